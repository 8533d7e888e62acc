#pragma once

#include <Tool/DryRun.hpp>

namespace Mila::Tool {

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
