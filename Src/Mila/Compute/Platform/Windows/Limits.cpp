#include <Mila/Compute/Platform/Limits.hpp>
#include <Mila/Compute/Platform/Windows/Calls.hpp>

namespace Mila::Dnn::Compute::Detail::System {
namespace {

MEMORYSTATUSEX memoryStatus() noexcept {
    MEMORYSTATUSEX status{};
    status.dwLength = sizeof status;
    GlobalMemoryStatusEx(&status);
    return status;
}

} // namespace

std::size_t totalMemory() noexcept { return memoryStatus().ullTotalPhys; }

// The second figure is what the process may still commit.
std::optional<std::size_t> availableMemory() {
    const MEMORYSTATUSEX status = memoryStatus();
    return std::min(status.ullAvailPhys, status.ullAvailPageFile);
}

std::optional<std::size_t> addressRoom() { return std::nullopt; }

} // namespace Mila::Dnn::Compute::Detail::System
