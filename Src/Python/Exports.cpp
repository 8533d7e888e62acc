// What Python calls, through ctypes. Each function returns null, or the message of its failure.
#include "TorchAllocator.hpp"

#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>

using namespace Mila::Dnn::Compute;

namespace {

template <class Action> const char* reporting(Action action) noexcept {
    thread_local std::string message;
    try {
        action();
        return nullptr;
    } catch (const std::exception& error) {
        return (message = error.what()).c_str();
    }
}

} // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* milaUseInPyTorch() { return reporting(Mila::Python::useInPyTorch); }

const char* milaTrim(int device) {
    return reporting([=] { CudaDeviceMemoryResource(device).trim(); });
}

/// Writes four numbers: live, its peak, held, and its peak.
const char* milaStatistics(int device, std::size_t* figures) {
    return reporting([=] {
        const MemoryStatistics now = CudaDeviceMemoryResource(device).statistics();
        std::ranges::copy(std::array{now.liveBytes, now.peakLiveBytes, now.heldBytes, now.peakHeldBytes}, figures);
    });
}
}
#pragma GCC visibility pop
