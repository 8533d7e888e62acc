// Listing devices and choosing among them.
#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>

#include <algorithm>

namespace Mila::Dnn::Compute {

bool cudaIsAvailable() noexcept {
    try {
        return cudaDeviceCount() > 0;
    } catch (const CudaError&) {
        return false;
    }
}

std::vector<CudaDeviceProps> allDevices() {
    std::vector<CudaDeviceProps> devices;
    for (int device = 0, count = cudaDeviceCount(); device < count; ++device) {
        devices.emplace_back(device);
    }
    return devices;
}

int deviceWithMostFreeMemory() {
    auto devices = allDevices();
    std::exception_ptr refusal;
    for (CudaDeviceProps& props : devices) {
        try {
            props.refresh();
        } catch (const CudaError&) {
            refusal = std::current_exception();
        }
    }
    const auto best = std::ranges::max_element(devices, {}, &CudaDeviceProps::freeMemory);
    if (!best->freeMemory) {
        std::rethrow_exception(refusal);
    }
    return best->ordinal;
}

} // namespace Mila::Dnn::Compute
