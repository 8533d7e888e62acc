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
#include <utility>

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
    Job* next = nullptr; ///< Among the open ones.
};

/// Where a helper that is awake waits to be handed a job. Helpers that take turns at a lock need 2 µs each to join.
class alignas(64) HelperSeat {
public:
    bool sitDown() noexcept { return state_ == empty && change(empty, waiting); }
    bool standUp() noexcept { return change(waiting, empty); } ///< Fails while a job is on offer.

    bool offer(Job& job) noexcept { return change(waiting, offering(job)); }
    bool withdraw(Job& job) noexcept { return state_ == offering(job) && change(offering(job), waiting); }
    [[nodiscard]] bool worksOn(const Job& job) const noexcept { return state_ == offering(job) + accepted; }

    Job* accept() noexcept {
        const std::uintptr_t seen = state_;
        return seen != waiting && change(seen, seen + accepted) ? std::bit_cast<Job*>(seen) : nullptr;
    }
    void finish() noexcept { state_ = waiting; }

private:
    static constexpr std::uintptr_t empty = 0;
    static constexpr std::uintptr_t waiting = 1;
    static constexpr std::uintptr_t accepted = 1; ///< Added to a job's address.

    static std::uintptr_t offering(const Job& job) noexcept { return reinterpret_cast<std::uintptr_t>(&job); }
    bool change(std::uintptr_t from, std::uintptr_t to) noexcept { return state_.compare_exchange_strong(from, to); }

    std::atomic<std::uintptr_t> state_{empty};
};

/// Threads that help with jobs. A job never waits for one that has yet to join it, so one that is slow to wake,
/// cannot be started or was lost in a fork costs nothing. OpenMP's threads would hang a forked child.
class Crew {
public:
    void run(Job& job) noexcept {
        const std::uint32_t seated = seatsAmong(job.vacant, [&job](HelperSeat& seat) { return seat.offer(job); });
        ready_ -= std::popcount(seated);
        const bool open = (job.vacant ^= seated) != 0;
        if (open || vacancies_ != 0) { // Another job may have counted on those helpers.
            auto lock = lockBriefly(mutex_);
            if (open) {
                job.next = std::exchange(open_, &job);
                vacancies_ += countOf(job.vacant);
            }
            recruit(std::move(lock));
        }
        job.work(0);
        if (open) {
            const auto lock = lockBriefly(mutex_);
            for (Job** link = &open_; *link != nullptr; link = &(*link)->next) {
                if (*link == &job) {
                    *link = job.next;
                    break;
                }
            }
            vacancies_ -= countOf(job.vacant);
        }
        ready_ += std::popcount(seatsAmong(seated, [&job](HelperSeat& seat) { return seat.withdraw(job); }));
        std::uint32_t working = seated;
        const auto worksOnIt = [&job](const HelperSeat& seat) { return seat.worksOn(job); };
        for (const auto until = Clock::now() + awake;
             (working = seatsAmong(working, worksOnIt)) != 0 || job.helping != 0;) {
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

    static std::size_t countOf(std::uint32_t indices) noexcept {
        return static_cast<std::size_t>(std::popcount(indices));
    }

    /// Those of the indices whose seat passes the test.
    template <class Test> std::uint32_t seatsAmong(std::uint32_t indices, const Test& test) noexcept {
        std::uint32_t passed = 0;
        for (; indices != 0; indices &= indices - 1) {
            const int index = std::countr_zero(indices);
            passed |= test(seats_[static_cast<std::size_t>(index)]) ? 1U << index : 0;
        }
        return passed;
    }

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
        const auto ready = static_cast<std::size_t>(std::max(ready_.load(), 0));
        const std::size_t wanted = std::min<std::size_t>(vacancies_ - std::min(vacancies_.load(), ready), 2);
        const std::size_t woken = std::min(wanted, sleeping_ - calls_);
        const std::size_t started = std::min(wanted - woken, mostHelpers_ - threads_);
        ready_ += static_cast<int>(woken + started);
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
        bool seated = false;
        const auto isUp = [&] { return !(seated = seated && !seats_[index].standUp()); };
        do {
            for (auto until = Clock::now() + awake; Clock::now() < until || !isUp(); pause()) {
                seated = seated || (index != 0 && seats_[index].sitDown());
                if ((seated && takeOffer(index)) || (vacancies_ != 0 && isUp() && join(index))) {
                    until = Clock::now() + awake;
                }
            }
        } while (sleepUntilCalled());
    }

    bool takeOffer(std::size_t index) noexcept {
        Job* job = seats_[index].accept();
        if (job != nullptr) {
            job->work(index);
            ++ready_;
            seats_[index].finish();
        }
        return job != nullptr;
    }

    // A thread takes the index that it had last, if it can: that part of the memory may still be in its cache.
    bool join(std::size_t& index) {
        std::unique_lock lock(mutex_, std::try_to_lock);
        if (!lock || open_ == nullptr) {
            return false;
        }
        Job& job = *open_;
        index = (job.vacant >> index & 1U) != 0 ? index : static_cast<std::size_t>(std::bit_width(job.vacant)) - 1;
        job.vacant ^= 1U << index;
        if (job.vacant == 0) {
            open_ = job.next;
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

    std::array<HelperSeat, mostThreads> seats_; ///< By index.
    alignas(64) std::atomic<std::size_t> vacancies_{0};
    /// Threads that look for a job, or are about to. It is too low for a moment after an offer is withdrawn.
    alignas(64) std::atomic<int> ready_{0};
    std::mutex mutex_; ///< Guards the rest, and each open job's `vacant`.
    std::condition_variable alarm_;
    Job* open_ = nullptr; ///< A list that needs no memory: nothing may throw while a job is on offer.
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
