#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>

#include <mutex>

// Clang cannot follow a lock into a lambda, nor over a fork, so those go unchecked.
#define MILA_GUARDED_BY(mutex) MILA_LOCKING(guarded_by(mutex))
#define MILA_REQUIRES(...) MILA_LOCKING(requires_capability(__VA_ARGS__))
#define MILA_UNCHECKED_LOCKS MILA_LOCKING(no_thread_safety_analysis)

namespace Mila::Dnn::Compute::Detail {

/// A `std::mutex` whose use Clang can check, and at which a thread waits a little before it sleeps.
class MILA_LOCKING(capability("mutex")) Mutex {
public:
    /// Holds the mutex for its life.
    class MILA_LOCKING(scoped_lockable) Guard {
    public:
        explicit Guard(Mutex& mutex) MILA_LOCKING(acquire_capability(mutex)) : lock_(mutex) {}
        Guard(const Guard&) = delete;
        Guard& operator=(const Guard&) = delete;
        ~Guard() MILA_LOCKING(release_capability()) = default;

    private:
        std::scoped_lock<Mutex> lock_;
    };

    /// For holding it over a fork, or within another lock.
    void lock() noexcept MILA_UNCHECKED_LOCKS {
        if constexpr (checksLockOrder) {
            mutex_.lock();
        } else if (!mutex_.try_lock()) [[unlikely]] {
            lockAfterOthers();
        }
    }

    void unlock() noexcept MILA_UNCHECKED_LOCKS { mutex_.unlock(); }

private:
    void lockAfterOthers() noexcept;

    std::mutex mutex_;
};

} // namespace Mila::Dnn::Compute::Detail
