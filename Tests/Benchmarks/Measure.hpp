// Each benchmark prints its figures as lines of JSON, and run.py makes the tables.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <stdexcept>
#include <vector>

inline void report(std::string_view table, std::string_view row, std::string_view column, double value) {
    fmt::print(R"([{:?}, {:?}, {:?}, {}])"
               "\n",
               table, row, column, value);
    std::fflush(stdout);
}

inline double median(std::vector<double> values) {
    std::ranges::sort(values);
    return values[values.size() / 2];
}

template <class Action> double secondsOf(const Action& action) {
    const auto start = std::chrono::steady_clock::now();
    action();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// The median of five batches, after one to warm up, for each call.
template <class Action> double secondsEach(std::size_t batch, const Action& action) {
    std::vector<double> batches(6);
    std::ranges::generate(batches, [&] {
        return secondsOf([&] {
            for (std::size_t i = 0; i < batch; ++i) {
                action();
            }
        });
    });
    return median({batches.begin() + 1, batches.end()}) / static_cast<double>(batch);
}

/// Reports the microseconds that each contender's call takes. A contender is a name and a call, and they take turns.
/// `settle` ends each batch, within its time.
template <class Settle, class... Contenders>
void race(std::string_view table, std::string_view row, std::size_t batch, const Settle& settle,
          const Contenders&... contenders) {
    std::map<std::string_view, std::vector<double>> seconds;
    const auto turn = [&](const auto& contender) {
        seconds[contender.first].push_back(secondsEach(1, [&] {
            for (std::size_t i = 0; i < batch; ++i) {
                contender.second();
            }
            settle();
        }));
    };
    const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(100) * sizeof...(contenders);
    do {
        (turn(contenders), ...);
    } while (std::chrono::steady_clock::now() < until);
    for (const auto& [name, each] : seconds) {
        report(fmt::format("{}, us", table), row, name, 1e6 * median(each) / static_cast<double>(batch));
    }
}

inline void nothing() {}

/// Keeps the compiler from dropping a result.
template <class T> void keep(const T& value) { asm volatile("" : : "r"(&value) : "memory"); }

template <class Status> void require(Status status) {
    if (status != Status{}) {
        throw std::runtime_error(fmt::format("a call failed with {}", static_cast<int>(status)));
    }
}
