#pragma once

#include <Benchmarks/Measure.hpp>

#include <thrust/device_vector.h>
#include <thrust/sort.h>

/// Times a loop of sorts, each with the policy that `makePolicy` gives.
template <class MakePolicy> void benchSort(std::string_view name, MakePolicy makePolicy) {
    for (const std::size_t count : {10'000, 1'000'000}) {
        thrust::device_vector<int> keys(count);
        report("thrust::sort, us", fmt::format("{} keys", count), name, 1e6 * secondsEach(100, [&] { thrust::sort(makePolicy(), keys.begin(), keys.end()); }));
    }
}
