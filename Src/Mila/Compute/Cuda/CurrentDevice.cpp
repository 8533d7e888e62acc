#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Cuda/CurrentDevice.hpp>
#include <Mila/Compute/Pool/Address.hpp>

namespace Mila::Dnn::Compute {

using namespace Detail;

std::shared_ptr<void> Detail::bindDevice(int device) {
    return std::make_shared<ContextScope>(Context::primary(device));
}

int currentDevice() {
    CUdevice device = 0;
    if (Context::current() != nullptr) {
        driver().CtxGetDevice(&device); // After a reset it may have no answer.
    }
    return device;
}

int Detail::deviceOf(const void* pointer) {
    int device = 0;
    if (driver().deviceCount > 1) {
        check(driver().PointerGetAttribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, toAddress(pointer)),
              "cuPointerGetAttribute");
    }
    return device;
}

} // namespace Mila::Dnn::Compute
