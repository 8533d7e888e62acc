// The rate of the link between the host and the device.
#pragma once

#include <Benchmarks/Measure.hpp>
#include <Mila/Compute/Compute.hpp>

/// In GB/s, from and to pinned memory.
struct LinkRates {
    double toHost;
    double toDevice;
};

inline LinkRates linkRates() {
    using namespace Mila::Dnn::Compute;
    const Stream stream;
    TensorBuffer<char, CudaPinnedMemoryResource> host(gibi, {}, stream);
    TensorBuffer<char, CudaDeviceMemoryResource> card(gibi, {}, stream);
    return {gibi / 1e9 / secondsEach(1, [&] { copy(card, host, stream), stream.synchronize(); }),
            gibi / 1e9 / secondsEach(1, [&] { copy(host, card, stream), stream.synchronize(); })};
}
