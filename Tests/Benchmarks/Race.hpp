// Calls that are timed side by side, on one thread or on several at once.
#pragma once

#include <Benchmarks/Measure.hpp>

#include <atomic>
#include <barrier>
#include <map>
#include <thread>

inline constexpr int largestTeam = 16;

/// Threads that run the same races in step.
struct Team {
    explicit Team(int count) : size(count), together(count) {}

    /// The leader's answer, for all.
    bool agree(bool answer) { return mean(leads && answer ? 1 : 0) != 0; }

    /// The seconds that `call` takes while all threads repeat it, from their common start to the last end. A median of
    /// single calls would leave out the waits of the threads that an unfair lock holds back.
    template <class Call> double secondsTogether(const Call& call) {
        constexpr std::chrono::milliseconds overlap(10);
        int calls = 0;
        together.arrive_and_wait();
        const double seconds = secondsOf([&] {
            for (const auto until = std::chrono::steady_clock::now() + overlap;
                 calls == 0 || std::chrono::steady_clock::now() < until; ++calls) {
                call();
            }
            together.arrive_and_wait();
        });
        return mean(seconds) / mean(calls);
    }

    /// Of one value from each thread.
    double mean(double value) {
        sum += value;
        together.arrive_and_wait();
        const double result = sum / size;
        together.arrive_and_wait();
        if (leads) {
            sum = 0;
        }
        together.arrive_and_wait();
        return result;
    }

    int size;
    std::barrier<> together;
    std::atomic<double> sum{0};
    static inline thread_local Team* mine = nullptr;
    static inline thread_local bool leads = true;
};

/// Runs `body(threads)` on this thread alone, and then on each of 8 and of 16 threads.
template <class Body> void onTeams(const Body& body) {
    body(1);
    for (const int count : {8, largestTeam}) {
        Team team(count);
        std::vector<std::jthread> threads;
        for (int index = 0; index < count; ++index) {
            threads.emplace_back([&, index] {
                Team::mine = &team;
                Team::leads = index == 0;
                body(count);
            });
        }
    }
}

/// Reports the microseconds that each contender's call takes. A contender is a name and a call, and they take turns.
/// `settle` ends each batch, within its time.
template <class Settle, class... Contenders>
void race(std::string_view table, std::string_view row, std::size_t batch, const Settle& settle,
          const Contenders&... contenders) {
    using namespace std::chrono_literals;
    const auto now = std::chrono::steady_clock::now;
    Team alone(1);
    Team& team = Team::mine != nullptr ? *Team::mine : alone;
    std::map<std::string_view, std::vector<double>> seconds;
    const auto turn = [&](const auto& contender) {
        const auto calls = [&] {
            for (std::size_t i = 0; i < batch; ++i) {
                contender.second();
            }
            settle();
        };
        seconds[contender.first].push_back(team.size > 1 ? team.secondsTogether(calls) : secondsEach(1, calls));
    };
    const auto until = now() + 100ms * sizeof...(contenders);
    const int leastTurns = team.size > 1 ? 3 : 1; // A team has no call to warm up.
    for (int turns = 0; team.agree(turns < leastTurns || now() < until); ++turns) {
        (turn(contenders), ...);
    }
    const auto title =
        team.size > 1 ? fmt::format("{} on {} threads, us", table, team.size) : fmt::format("{}, us", table);
    for (const auto& [name, each] : seconds) {
        if (Team::leads) {
            report(title, row, name, 1e6 * median(each) / static_cast<double>(batch));
        }
    }
}

inline void nothing() {}
