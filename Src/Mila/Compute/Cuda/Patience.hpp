#pragma once

#include <Mila/Compute/Pool/Timeline.hpp>

#include <chrono>

namespace Mila::Dnn::Compute::Detail {

using Clock = std::chrono::steady_clock;

/// Short waits for fences. A device that stays busy is waited for only a tenth of the time.
class Patience {
public:
    /// Whether none of the fences is pending after `limit`. Waiting cannot help one that is blocked, so that counts
    /// too.
    bool await(std::span<const Fence> fences, Clock::duration limit) {
        if (!anyPending(fences)) {
            return true;
        }
        if (const auto start = Clock::now(); start > busyUntil_.load()) {
            while (Clock::now() < start + limit) {
                if (!anyPending(fences)) {
                    return true;
                }
            }
            busyUntil_ = start + 10 * limit;
        }
        return false;
    }

private:
    std::atomic<Clock::time_point> busyUntil_{};
};

} // namespace Mila::Dnn::Compute::Detail
