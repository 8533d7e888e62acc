#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <cstddef>
#include <cstdint>

namespace Mila::Dnn::Compute {

/// A pool's figures at one moment.
struct MemoryStatistics {
    std::size_t liveBytes = 0; ///< Requested and not yet freed.
    std::size_t peakLiveBytes = 0;
    std::size_t heldBytes = 0; ///< Physical memory taken from the system.
    std::size_t peakHeldBytes = 0;
    std::size_t liveBlocks = 0;
    std::uint64_t allocations = 0;
    std::uint64_t driverCalls = 0; ///< Calls that took, mapped or returned memory.
    std::uint64_t invalidFrees = 0; ///< Frees that were reported and ignored.
    std::size_t mappings = 0; ///< Pages, and their second mappings in stitches.
    std::uint64_t timesAtLimit = 0; ///< Allocations for which the pool could not simply grow.
    std::size_t savedBytes = 0; ///< Host memory that holds what was live at a sleep.

    /// Peak held over peak live, minus one.
    [[nodiscard]] double waste() const noexcept {
        return peakLiveBytes == 0 ? 0.0 : static_cast<double>(peakHeldBytes) / static_cast<double>(peakLiveBytes) - 1;
    }
};

} // namespace Mila::Dnn::Compute
