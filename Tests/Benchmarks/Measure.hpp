// Each benchmark prints its figures as lines of JSON, and run.py makes the tables.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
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

/// Keeps the compiler from dropping a result.
template <class T> void keep(const T& value) { asm volatile("" : : "r"(&value) : "memory"); }

template <class Status> void require(Status status) {
    if (status != Status{}) {
        throw std::runtime_error(fmt::format("a call failed with {}", static_cast<int>(status)));
    }
}
