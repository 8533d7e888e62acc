#pragma once

#include <Mila/Compute/Platform/System.hpp>

#include <chrono>
#include <mutex>

namespace Mila::Dnn::Compute::Detail {

/// Locks a mutex that is mostly held for less time than sleeping on it would take.
/// The result may hold nothing, if `needless()` becomes true meanwhile.
template <class Needless> std::unique_lock<std::mutex> lockBriefly(std::mutex& mutex, const Needless& needless) {
    constexpr std::chrono::microseconds patience{100};
    const auto now = std::chrono::steady_clock::now;
    std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock) {
        for (const auto until = now() + patience; now() < until; System::spinOnce()) {
            if (needless() || lock.try_lock()) {
                return lock;
            }
        }
        lock.lock();
    }
    return lock;
}

inline std::unique_lock<std::mutex> lockBriefly(std::mutex& mutex) {
    return lockBriefly(mutex, [] { return false; });
}

} // namespace Mila::Dnn::Compute::Detail
