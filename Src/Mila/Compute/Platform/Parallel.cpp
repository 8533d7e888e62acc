#include <Mila/Compute/Platform/BriefLock.hpp>
#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/Limits.hpp>
#include <Mila/Compute/Platform/Parallel.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/System.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace Mila::Dnn::Compute::Detail {
namespace {

constexpr std::size_t mostThreads = 16; // More would only wait for memory.

struct Job {
    void work(std::size_t index) noexcept {
        try {
            (*worker)(index);
        } catch (...) {
            if (!failed->exchange(true)) {
                failure = std::current_exception();
            }
        }
    }

    const std::function<void(std::size_t)>* worker;
    std::atomic<bool>* failed;
    std::uint32_t vacant; ///< A bit for each index that no thread has taken.
    std::atomic<std::size_t> helping{0};
    std::exception_ptr failure = nullptr;
};

/// Threads that help with jobs. A job never waits for one that has yet to join it, so one that is slow to wake,
/// cannot be started or was lost in a fork costs nothing. OpenMP's threads would hang a forked child.
class Crew {
public:
    void run(Job& job) {
        {
            auto lock = lockBriefly(mutex_);
            open_.push_back(&job);
            vacancies_ += static_cast<std::size_t>(std::popcount(job.vacant));
            recruit(std::move(lock));
        }
        job.work(0);
        {
            const auto lock = lockBriefly(mutex_);
            std::erase(open_, &job);
            vacancies_ -= static_cast<std::size_t>(std::popcount(job.vacant));
        }
        for (const auto until = Clock::now() + awake; job.helping != 0;) {
            if (Clock::now() < until) {
                pause();
            } else {
                System::sleepFor(awake);
            }
        }
    }

private:
    using Clock = std::chrono::steady_clock;
    static constexpr std::chrono::microseconds awake{100}; ///< About what waking a thread takes.
    static constexpr std::chrono::seconds asleep{1};

    // A system call on every turn would be much of a small job's time.
    static void pause() {
        thread_local unsigned turns = 0;
        System::spinOnce();
        if (++turns % 64 == 0) {
            std::this_thread::yield();
        }
    }

    // Each thread calls two more, so that none spends long on it.
    void recruit(std::unique_lock<std::mutex> lock) noexcept {
        const std::size_t wanted = std::min<std::size_t>(vacancies_ - std::min(vacancies_.load(), ready_.load()), 2);
        const std::size_t woken = std::min(wanted, sleeping_ - calls_);
        const std::size_t started = std::min(wanted - woken, mostHelpers_ - threads_);
        ready_ += woken + started;
        calls_ += woken;
        threads_ += started;
        lock.unlock();
        for (std::size_t i = 0; i < woken; ++i) {
            alarm_.notify_one();
        }
        for (std::size_t i = 0; i < started; ++i) {
            try {
                std::thread(&Crew::help, this).detach();
            } catch (const std::exception&) { // The job's own thread does the work.
                const auto relocked = lockBriefly(mutex_);
                --ready_;
                --threads_;
            }
        }
    }

    void help() {
        System::leaveSignalsToOthers();
        std::size_t index = 0;
        do {
            for (auto until = Clock::now() + awake; Clock::now() < until; pause()) {
                if (vacancies_ != 0 && join(index)) {
                    until = Clock::now() + awake;
                }
            }
        } while (sleepUntilCalled());
    }

    // A thread takes the index that it had last, if it can: that part of the memory may still be in its cache.
    bool join(std::size_t& index) {
        std::unique_lock lock(mutex_, std::try_to_lock);
        if (!lock || open_.empty()) {
            return false;
        }
        Job& job = *open_.back();
        index = (job.vacant >> index & 1U) != 0 ? index : static_cast<std::size_t>(std::bit_width(job.vacant)) - 1;
        job.vacant ^= 1U << index;
        if (job.vacant == 0) {
            open_.pop_back();
        }
        ++job.helping;
        --vacancies_;
        --ready_;
        recruit(std::move(lock));
        job.work(index);
        ++ready_;
        --job.helping;
        return true;
    }

    bool sleepUntilCalled() {
        auto lock = lockBriefly(mutex_);
        if (vacancies_ != 0) {
            return true;
        }
        --ready_;
        ++sleeping_;
        const bool called = alarm_.wait_for(lock, asleep, [this] { return calls_ != 0; });
        --sleeping_;
        --(called ? calls_ : threads_);
        return called;
    }

    alignas(64) std::atomic<std::size_t> vacancies_{0};
    alignas(64) std::atomic<std::size_t> ready_{0}; ///< Threads that look for a job, or are about to.
    std::mutex mutex_; ///< Guards the rest, and each open job's `vacant`.
    std::condition_variable alarm_;
    std::vector<Job*> open_;
    std::size_t mostHelpers_ = std::max(System::processors(), mostThreads) - 1;
    std::size_t threads_ = 0;
    std::size_t sleeping_ = 0;
    std::size_t calls_ = 0; ///< So many of the sleeping have been called.
};

struct ProcessCrew {
    static constexpr const char* processName = "Crew";
    ProcessCrew() {
        System::onFork(nullptr, nullptr, [] { std::construct_at(&processWide<ProcessCrew>().crew); });
    }
    Crew crew;
};

// Before any thread can fork while another is half-way through making it.
MILA_COMPUTE_AT_LOAD(makeCrew) { processWide<ProcessCrew>(); }

} // namespace

std::size_t threadsFor(std::size_t bytes, std::size_t bytesPerThread) noexcept {
    const std::size_t useful = std::min(bytes / bytesPerThread, mostThreads);
    if (useful <= 1) {
        return 1;
    }
    constexpr std::size_t roomForEach = std::size_t{1} << 30; // A thread's stack and arena take 72 MiB, for good.
    try {
        return std::min({useful, System::processors(),
                         System::addressRoom().value_or(mostThreads * roomForEach) / roomForEach + 1});
    } catch (const std::bad_alloc&) {
        return 1;
    }
}

void runOnThreads(std::size_t count, std::atomic<bool>& failed, const std::function<void(std::size_t)>& worker) {
    Job job{&worker, &failed, (1U << std::clamp<std::size_t>(count, 1, mostThreads)) - 2};
    if (count > 1) {
        processWide<ProcessCrew>().crew.run(job);
    } else {
        job.work(0);
    }
    if (job.failure) {
        std::rethrow_exception(job.failure);
    }
}

void forEachOnThreads(std::size_t count, std::size_t threads,
                      const std::function<void(std::size_t, std::size_t)>& action) {
    struct alignas(64) Share {
        std::atomic<std::size_t> next;
        std::size_t end = 0;
    };
    std::array<Share, mostThreads> shares;
    threads = std::clamp<std::size_t>(threads, 1, mostThreads);
    for (std::size_t thread = 0; thread < threads; ++thread) {
        shares[thread].next.store(count * thread / threads, std::memory_order_relaxed);
        shares[thread].end = count * (thread + 1) / threads;
    }
    std::atomic<bool> failed{false};
    runOnThreads(threads, failed, [&](std::size_t thread) {
        for (std::size_t turn = 0; turn < threads; ++turn) { // Its own share, and then what is left of the others'.
            auto& [next, end] = shares[(thread + turn) % threads];
            while (!failed && next < end) {
                if (const std::size_t index = next++; index < end) {
                    action(index, thread);
                }
            }
        }
    });
}

void forEachChunk(std::size_t bytes, std::size_t chunkBytes,
                  const std::function<void(std::size_t, std::size_t, std::size_t)>& action) {
    forEachOnThreads((bytes + chunkBytes - 1) / chunkBytes, threadsFor(bytes),
                     [&](std::size_t chunk, std::size_t thread) {
                         action(chunk * chunkBytes, std::min(chunkBytes, bytes - chunk * chunkBytes), thread);
                     });
}

} // namespace Mila::Dnn::Compute::Detail
