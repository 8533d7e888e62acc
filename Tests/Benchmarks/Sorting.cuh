#pragma once

#include <Benchmarks/Measure.hpp>

#include <thrust/device_vector.h>
#include <thrust/sort.h>

#include <map>

/// Times loops of sorts. A contender is a name and what makes its policy, and they take turns.
template <class... Contenders> void benchSorts(const Contenders&... contenders) {
    for (const std::size_t count : {10'000, 1'000'000}) {
        thrust::device_vector<int> keys(count);
        std::map<std::string_view, std::vector<double>> seconds;
        for (int round = 0; round < 15; ++round) {
            (seconds[contenders.first].push_back(
                 secondsEach(10, [&] { thrust::sort(contenders.second(), keys.begin(), keys.end()); })),
             ...);
        }
        for (const auto& [name, each] : seconds) {
            report("thrust::sort, us", fmt::format("{} keys", count), name, 1e6 * median(each));
        }
    }
}
