// One busy load under one allocator: the calls that a load makes, and the figures that come of them.
//
// Beyond what Workloads.hpp asks, the allocator has `streams`, an `Event` type, `held()` and `trim()`, and throws
// `std::bad_alloc` when it is out of memory. It may have `deallocateAfterUse` and `driverCalls`.
#pragma once

#include <Benchmarks/BusyKernel.hpp>
#include <Benchmarks/CallClock.hpp>

#include <cuda_runtime_api.h>

#include <atomic>
#include <deque>
#include <numeric>

namespace Busy {

/// An allocator's own figures for the physical memory that it has.
struct Held {
    std::size_t now = 0;
    std::size_t peak = 0;
};

using Blocks = std::vector<Block>;

/// Threads may share it, if each stream is used by one at a time.
template <class Allocator> class Run {
public:
    Run(std::string_view allocatorName, std::string_view load, std::size_t streams)
        : allocatorName_(allocatorName), load_(load), allocator_(streams), orders_(streams), calls_(streams) {}

    Block allocate(std::size_t bytes, std::size_t stream) {
        Block block{nullptr, bytes, stream, ++lastTag_};
        calls_[stream].allocations.push_back(
            clock_.nanosecondsOf([&] { block.pointer = allocator_.allocate(bytes, stream); }));
        const std::size_t live = live_ += bytes;
        for (std::size_t peak = peakLive_; peak < live && !peakLive_.compare_exchange_weak(peak, live);) {
        }
        return block;
    }

    /// Frees a block after the work on `user`, which must already follow the block's work on its own stream.
    void release(const Block& block, std::size_t user) {
        live_ -= block.bytes;
        calls_[user].freeNanoseconds += clock_.nanosecondsOf([&] {
            if constexpr (requires { &Allocator::deallocateAfterUse; }) {
                if (user != block.stream) {
                    return allocator_.deallocateAfterUse(block.pointer, user);
                }
            }
            allocator_.deallocate(block.pointer, block.bytes, user);
        });
    }

    void release(const Block& block) { release(block, block.stream); }

    void launch(std::size_t stream, unsigned microseconds, const Blocks& written, const Blocks& read = {}) {
        Busy::launch(allocator_.streams[stream].get(), microseconds, written, read);
    }

    /// Makes later work on `stream` wait for what is queued on `first`.
    void follow(std::size_t stream, std::size_t first) {
        Event& event = orders_[first];
        event.record(allocator_.streams[first]);
        if constexpr (hasOwnCalls) {
            allocator_.streams[stream].wait(event);
        } else {
            require(cudaStreamWaitEvent(allocator_.streams[stream].get(), event.get(), 0));
        }
    }

    void synchronize(std::size_t stream) {
        if constexpr (hasOwnCalls) {
            allocator_.streams[stream].synchronize();
        } else {
            require(cudaStreamSynchronize(allocator_.streams[stream].get()));
        }
    }

    /// Marks the stream's work, and holds the host until no more than `depth` marks are ahead of the device.
    void throttle(std::size_t stream, std::size_t depth) {
        Event& mark = marks_.at(marked_ % depth);
        if (marked_++ >= depth) {
            mark.synchronize();
        }
        mark.record(allocator_.streams[stream]);
    }

    /// Drops a stream, busy or not, and puts a new one in its place.
    void replace(std::size_t stream) { allocator_.streams[stream] = Stream(); }

    /// Trims, and reports what is still held.
    void trim() {
        require(cudaDeviceSynchronize());
        allocator_.trim();
        figure("busy held over live after a trim", ratio(allocator_.held().now, live_));
    }

    /// Calls `step(number)` to warm up and then to be timed, and reports. A slow allocator is cut off, and its wall
    /// time is then that of all steps at the pace so far.
    template <class Step> void measure(std::size_t warmSteps, std::size_t steps, const Step& step) {
        const std::size_t warmed = repeat(0, warmSteps, warmUpLimit, step);
        std::ranges::fill(calls_, Calls());
        const double callsBefore = driverCalls();
        std::size_t done = 0;
        const double seconds = secondsOf([&] { done = repeat(warmed, steps, timedLimit, step); });
        if (const std::uint64_t count = wrongWords(); count != 0) {
            throw std::runtime_error(fmt::format("{} wrong words", count));
        }
        figure("busy wall time, ms", 1e3 * seconds * ratio(steps, done));
        reportCalls();
        figure("busy peak held, GiB", ratio(allocator_.held().peak, std::size_t{1} << 30));
        figure("busy held over live", ratio(allocator_.held().peak, peakLive_));
        if constexpr (countsDriverCalls) {
            figure("busy driver calls once warm", driverCalls() - callsBefore);
        }
        if (warmed + done < warmSteps + steps) {
            figure("busy steps done before the cut-off, %", 100 * ratio(warmed + done, warmSteps + steps));
        }
    }

    void reportOutOfMemory() const { figure("out of memory", 1); }

private:
    using Stream = typename decltype(Allocator::streams)::value_type;
    using Event = typename Allocator::Event;

    static constexpr bool hasOwnCalls = requires(const Stream& stream, const Event& event) { stream.wait(event); };
    static constexpr bool countsDriverCalls = requires { &Allocator::driverCalls; };
    static constexpr std::chrono::seconds warmUpLimit{1};
    static constexpr std::chrono::seconds timedLimit{2};
    static constexpr std::size_t deepestThrottle = 64;

    /// Of one stream, on a cache line of their own.
    struct alignas(64) Calls {
        std::deque<double> allocations; ///< In nanoseconds. A vector would stall the load as it grows.
        double freeNanoseconds = 0;
    };

    static double ratio(std::size_t over, std::size_t under) {
        return static_cast<double>(over) / static_cast<double>(under);
    }

    /// Returns how many steps it made within the limit, once the device has ended them.
    template <class Step>
    static std::size_t repeat(std::size_t first, std::size_t count, std::chrono::seconds limit, const Step& step) {
        const auto until = std::chrono::steady_clock::now() + limit;
        std::size_t done = 0;
        while (done < count && std::chrono::steady_clock::now() < until) {
            step(first + done++);
        }
        require(cudaDeviceSynchronize());
        return done;
    }

    [[nodiscard]] double driverCalls() const {
        if constexpr (countsDriverCalls) {
            return static_cast<double>(allocator_.driverCalls());
        } else {
            return 0;
        }
    }

    void reportCalls() const {
        std::vector<double> allocations;
        double nanoseconds = 0;
        for (const Calls& calls : calls_) {
            allocations.insert(allocations.end(), calls.allocations.begin(), calls.allocations.end());
            nanoseconds = std::accumulate(calls.allocations.begin(), calls.allocations.end(), nanoseconds);
            nanoseconds += calls.freeNanoseconds;
        }
        figure("busy p99 of an allocation, us", quantile(allocations, 0.99) / 1e3);
        figure("busy pair, ns", nanoseconds / static_cast<double>(allocations.size()));
    }

    void figure(std::string_view table, double value) const { report(table, load_, allocatorName_, value); }

    std::string_view allocatorName_;
    std::string_view load_;
    Allocator allocator_;
    CallClock clock_;
    std::vector<Event> orders_;
    std::vector<Event> marks_ = std::vector<Event>(deepestThrottle); // Made first: a full card may refuse them.
    std::size_t marked_ = 0;
    std::vector<Calls> calls_;
    std::atomic<std::uint32_t> lastTag_{0};
    std::atomic<std::size_t> live_{0};
    std::atomic<std::size_t> peakLive_{0};
};

} // namespace Busy
