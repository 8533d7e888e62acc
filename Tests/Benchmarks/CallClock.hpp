// A clock that is cheap enough to time single calls.
#pragma once

#include <Benchmarks/Measure.hpp>

#include <cstdint>
#include <thread>

class CallClock {
public:
    /// Takes 10 ms, to find the rate and the clock's own cost.
    CallClock() {
        std::uint64_t ticks = 0;
        const double seconds =
            secondsOf([&] { ticks = ticksOf([] { std::this_thread::sleep_for(std::chrono::milliseconds(10)); }); });
        nanosecondsPerTick_ = 1e9 * seconds / static_cast<double>(ticks);
        std::vector<double> empty(10'001);
        std::ranges::generate(empty, [] { return static_cast<double>(ticksOf([] {})); });
        ownTicks_ = median(empty);
    }

    /// Without the clock's own cost.
    template <class Action> [[nodiscard]] double nanosecondsOf(const Action& action) const {
        return (static_cast<double>(ticksOf(action)) - ownTicks_) * nanosecondsPerTick_;
    }

private:
    template <class Action> static std::uint64_t ticksOf(const Action& action) {
        const std::uint64_t start = now();
        action();
        return now() - start;
    }

    static std::uint64_t now() {
#ifdef __x86_64__
        std::uint32_t low = 0;
        std::uint32_t high = 0;
        // The fences keep the timed call's instructions between the two readings.
        asm volatile("lfence; rdtsc; lfence" : "=a"(low), "=d"(high) : : "memory");
        return std::uint64_t{high} << 32 | low;
#else
        return static_cast<std::uint64_t>(std::chrono::steady_clock::now().time_since_epoch().count());
#endif
    }

    double nanosecondsPerTick_ = 0;
    double ownTicks_ = 0;
};
