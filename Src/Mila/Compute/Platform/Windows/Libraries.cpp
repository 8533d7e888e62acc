#include <Mila/Compute/Platform/Libraries.hpp>
#include <Mila/Compute/Platform/Windows/Calls.hpp>

namespace Mila::Dnn::Compute::Detail::System {

void* functionOfLoadedDriver(const char* name) noexcept {
    HMODULE driver = nullptr;
    return GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_PIN, driverFile, &driver)
               ? reinterpret_cast<void*>(GetProcAddress(driver, name))
               : nullptr;
}

} // namespace Mila::Dnn::Compute::Detail::System
