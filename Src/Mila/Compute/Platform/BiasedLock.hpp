#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/Mutex.hpp>
#include <Mila/Compute/Platform/System.hpp>

#include <atomic>
#include <forward_list>
#include <thread>

namespace Mila::Dnn::Compute::Detail {

/// A mutex that costs its usual thread no atomic read-modify-write.
///
/// A thread that locks it many times in a row is granted a bias, and then enters by raising its own
/// flag. Any other thread withdraws the bias, fences all threads, and waits for that flag to fall.
///
/// Why that holds on a weakly ordered processor. The owner raises its flag and then reads the bias; the other thread
/// clears the bias and then reads the flag. Each needs a full fence in between. The owner's is the one that
/// `fenceAllThreads` has it pass, somewhere in its program order, which the signal fence keeps the compiler from
/// changing. If it falls after the raising, the other thread sees the flag; if before, the owner sees the bias gone.
/// The flag's release and acquire then hand the guarded data over. It comes back by the mutex, under which alone a bias
/// is granted, and only by the thread that gets it.
class MILA_LOCKING(capability("mutex")) BiasedLock {
    struct Bias {
        const void* thread = nullptr;
        std::atomic<bool> inside{false};
    };

public:
    /// Holds the lock for its life.
    class MILA_LOCKING(scoped_lockable) Guard {
    public:
        [[MILA_COMPUTE_INLINE]] explicit Guard(BiasedLock& lock) MILA_LOCKING(acquire_capability(lock))
            : lock_(&lock), bias_(lock.enter()) {}
        Guard(const Guard&) = delete;
        Guard& operator=(const Guard&) = delete;

        [[MILA_COMPUTE_INLINE]] ~Guard() MILA_LOCKING(release_capability()) {
            if (bias_ != nullptr) [[likely]] {
                bias_->inside.store(false, std::memory_order_release);
            } else {
                lock_->mutex_.unlock();
            }
        }

    private:
        BiasedLock* lock_;
        Bias* bias_;
    };

    /// For holding it over a fork.
    void lock() noexcept {
        mutex_.lock();
        withdrawBias();
    }

    void unlock() noexcept { mutex_.unlock(); }

private:
    static constexpr unsigned streakForBias = 512;

    [[MILA_COMPUTE_INLINE]] Bias* enter() noexcept {
        Bias* bias = bias_.load(std::memory_order_acquire);
        if (bias->thread == thisThread()) [[likely]] {
            bias->inside.store(true, std::memory_order_relaxed);
            std::atomic_signal_fence(std::memory_order_seq_cst);
            if (bias_.load(std::memory_order_acquire) == bias) [[likely]] {
                return bias;
            }
            bias->inside.store(false, std::memory_order_release);
        }
        enterByMutex();
        return nullptr;
    }

    void withdrawBias() noexcept {
        if (const Bias* bias = bias_.load(std::memory_order_relaxed); bias != &nobody_) {
            bias_.store(&nobody_);
            System::fenceAllThreads();
            while (bias->inside.load(std::memory_order_acquire)) {
                std::this_thread::yield();
            }
        }
    }

    [[MILA_COMPUTE_NOINLINE]] void enterByMutex() noexcept {
        lock();
        streak_ = lastThread_ == thisThread() ? streak_ + 1 : 0;
        lastThread_ = thisThread();
        if (streak_ >= streakForBias && System::canFenceAllThreads()) {
            bias_.store(&ownBias(), std::memory_order_release);
        }
    }

    // A flag for each thread: one that lost its bias may still raise and lower its flag once.
    Bias& ownBias() noexcept {
        for (Bias& bias : biases_) {
            if (bias.thread == thisThread()) {
                return bias;
            }
        }
        try {
            biases_.emplace_front().thread = thisThread();
            return biases_.front();
        } catch (const std::bad_alloc&) {
            return nobody_;
        }
    }

    std::atomic<Bias*> bias_{&nobody_};
    Bias nobody_;
    Mutex mutex_;
    const void* lastThread_ = nullptr;
    unsigned streak_ = 0;
    std::forward_list<Bias> biases_;
};

} // namespace Mila::Dnn::Compute::Detail
