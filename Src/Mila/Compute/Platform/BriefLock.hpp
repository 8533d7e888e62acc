#pragma once

#include <Mila/Compute/Platform/System.hpp>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace Mila::Dnn::Compute::Detail {

/// Tries to take a lock for about half a millisecond. Each try takes the cache line from the holder, so they grow
/// rarer. A yield is a system call, so it comes last.
template <class Attempt> bool tryEverMoreRarely(const Attempt& attempt) noexcept {
    constexpr int tries = 20;
    constexpr unsigned mostSpins = 1024;
    unsigned spins = 16;
    for (int tried = 0; tried < tries; ++tried, spins = std::min(2 * spins, mostSpins)) {
        for (unsigned spin = 0; spin < spins; ++spin) {
            System::spinOnce();
        }
        if (attempt()) {
            return true;
        }
        if (spins == mostSpins) {
            std::this_thread::yield();
        }
    }
    return false;
}

/// A lock for a few instructions. Unlike mutexes, ThreadSanitizer lets one thread hold hundreds, as a fork must.
class SpinLock {
public:
    void lock() noexcept {
        if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
            lockAfterOthers();
        }
    }

    void unlock() noexcept { held_.store(false, std::memory_order_release); }

private:
    void lockAfterOthers() noexcept {
        while (!tryEverMoreRarely([this] {
            return !held_.load(std::memory_order_relaxed) && !held_.exchange(true, std::memory_order_acquire);
        })) {
        }
    }

    std::atomic<bool> held_{false};
};

/// Locks a mutex that is mostly held for less time than sleeping on it would take. It tries at a steady rate, for where
/// one wait matters more than the sum of all.
/// The result may hold nothing, if `needless()` becomes true meanwhile. Where the holder's work is likely to make
/// that so, rare tries let it serve more threads at once.
template <class Needless>
std::unique_lock<std::mutex> lockBriefly(std::mutex& mutex, const Needless& needless, unsigned spinsPerTry = 32) {
    constexpr std::chrono::microseconds patience{100};
    const auto now = std::chrono::steady_clock::now;
    std::unique_lock lock(mutex, std::try_to_lock);
    if (lock) {
        return lock;
    }
    for (const auto until = now() + patience; now() < until;) {
        for (unsigned spin = 0; spin < spinsPerTry; ++spin) {
            if (needless()) {
                return lock;
            }
            System::spinOnce();
        }
        if (lock.try_lock()) {
            return lock;
        }
    }
    lock.lock();
    return lock;
}

inline std::unique_lock<std::mutex> lockBriefly(std::mutex& mutex) {
    return lockBriefly(mutex, [] { return false; }, 1);
}

} // namespace Mila::Dnn::Compute::Detail
