#include <Mila/Compute/Platform/Processor.hpp>
#include <Mila/Compute/Platform/System.hpp>

#include <algorithm>
#include <chrono>

namespace Mila::Dnn::Compute::Detail::System {

void copyPastCache(std::byte* to, const std::byte* from, std::size_t bytes) noexcept {
    const std::size_t lead = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % cacheLineBytes);
    const std::size_t end = lead + (bytes - lead) / cacheLineBytes * cacheLineBytes;
    std::memcpy(to, from, lead);
    streamLines(to + lead, from + lead, end - lead);
    std::memcpy(to + end, from + end, bytes - end);
}

std::uint64_t ticks() noexcept {
#ifdef MILA_COMPUTE_X86
    return __rdtsc();
#else
    return static_cast<std::uint64_t>(std::chrono::steady_clock::now().time_since_epoch().count());
#endif
}

void spinOnce() noexcept { pauseProcessor(); }

} // namespace Mila::Dnn::Compute::Detail::System
