// Each benchmark prints its figures as lines of JSON, and run.py makes the tables.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <vector>

inline constexpr std::size_t kibi = 1024;
inline constexpr std::size_t mebi = kibi * kibi;
inline constexpr std::size_t gibi = kibi * mebi;

inline void report(std::string_view table, std::string_view row, std::string_view column, double value) {
    fmt::print(R"([{:?}, {:?}, {:?}, {}])"
               "\n",
               table, row, column, value);
    std::fflush(stdout);
}

inline double quantile(std::vector<double> values, double share) {
    std::ranges::sort(values);
    return values[static_cast<std::size_t>(share * static_cast<double>(values.size()))];
}

inline double median(std::vector<double> values) { return quantile(std::move(values), 0.5); }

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

/// Writes a byte in every page of a block, and returns it.
inline void* touch(void* block, std::size_t bytes) {
    for (std::size_t at = 0; at < bytes; at += 4096) {
        static_cast<volatile char*>(block)[at] = 1;
    }
    return block;
}

template <class Load> Load named(const std::vector<Load>& loads, std::string_view name) {
    const auto found = std::ranges::find(loads, name, &Load::name);
    if (found == loads.end()) {
        throw std::invalid_argument(fmt::format("there is no load {:?}: --list gives their names", name));
    }
    return *found;
}

template <class Load> void printNames(const std::vector<Load>& loads) {
    for (const Load& load : loads) {
        fmt::print("{}\n", load.name);
    }
}

template <class Status> void require(Status status) {
    if (status != Status{}) {
        throw std::runtime_error(fmt::format("a call failed with {}", static_cast<int>(status)));
    }
}
