#pragma once

#include <atomic>

namespace Mila::Dnn::Compute::Detail {

/// While this is not zero, every call takes the slow path, which looks for captures and forks, and records.
struct Diversions {
    static constexpr const char* processName = "Diversions";
    alignas(64) std::atomic<int> count{0};
};

} // namespace Mila::Dnn::Compute::Detail
