#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <optional>
#include <stdexcept>
#include <string_view>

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

    /// Peak held over peak live, minus one.
    [[nodiscard]] double waste() const noexcept {
        return peakLiveBytes == 0 ? 0.0 : static_cast<double>(peakHeldBytes) / static_cast<double>(peakLiveBytes) - 1;
    }
};

/// A request that cannot be met. The pool goes on working.
class OutOfMemory : public std::bad_alloc {
public:
    struct Figures {
        std::size_t requestedBytes = 0;
        std::size_t liveBytes = 0;
        std::size_t heldBytes = 0;
        std::optional<std::size_t> freeBytes; ///< Outside the pool, where that is known.
        std::optional<std::size_t> limitBytes;
    };

    OutOfMemory(std::string_view memoryName, const Figures& figures);

    [[nodiscard]] const char* what() const noexcept override { return message_.what(); }
    [[nodiscard]] const Figures& figures() const noexcept { return figures_; }

private:
    std::runtime_error message_; // A string that is copied without throwing.
    Figures figures_;
};

} // namespace Mila::Dnn::Compute
