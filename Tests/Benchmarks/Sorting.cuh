#pragma once

#include <Benchmarks/Race.hpp>

#include <thrust/device_vector.h>
#include <thrust/sort.h>

/// Times loops of sorts. A contender is a name and what makes its policy.
template <class... Contenders> void benchSorts(const Contenders&... contenders) {
    for (const std::size_t count : {10'000, 1'000'000}) {
        thrust::device_vector<int> keys(count);
        const auto sorting = [&keys](const auto& contender) {
            return std::pair{contender.first, [&] { thrust::sort(contender.second(), keys.begin(), keys.end()); }};
        };
        race("thrust::sort", fmt::format("{} keys", count), 10, nothing, sorting(contenders)...);
    }
}
