#pragma once

#include <Mila/Compute/Pool/DryRunSource.hpp>
#include <Mila/Compute/Pool/Pool.hpp>
#include <Tool/Trace.hpp>

namespace Mila::Tool {

using namespace Dnn::Compute;

/// The device pool on addresses alone, with streams whose work ends at once.
class DryRun {
public:
    explicit DryRun(std::size_t streams);

    void* allocate(std::size_t bytes, std::size_t stream) {
        void* pointer = pool_.tryAllocate(bytes, 1, *streams_[stream]);
        return pointer != nullptr ? pointer : pool_.allocate(bytes, 1, *streams_[stream]);
    }

    void deallocate(void* pointer, std::size_t bytes, std::size_t stream) noexcept {
        if (!pool_.tryDeallocate(pointer, bytes, *streams_[stream])) {
            pool_.deallocate(pointer, bytes, *streams_[stream]);
        }
    }

    Pool& pool() noexcept { return pool_; }

private:
    std::vector<std::shared_ptr<HostTimeline>> streams_;
    Pool pool_;
};

struct ReplayOptions {
    bool dryRun = true;
    int device = 0;
    unsigned passes = 3;
    std::optional<std::size_t> limit;
};

struct ReplayResult {
    struct Pass {
        double nanosecondsPerPair = 0;
        std::uint64_t driverCalls = 0;
    };

    std::string place; ///< The GPU's name, or "dry run".
    MemoryStatistics statistics;
    std::vector<Pass> passes; ///< Those that ended.
    std::optional<std::size_t> measuredBytes; ///< How far the GPU's free memory fell.
    std::optional<std::string> refusal; ///< Why it does not fit.
};

ReplayResult replay(const Trace& trace, const ReplayOptions& options);

} // namespace Mila::Tool
