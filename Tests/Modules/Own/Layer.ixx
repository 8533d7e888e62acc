// A user's own module, whose templates use the library after a plain import. It is in the manner of the Mila DNN
// library.
module;
#include <cstddef>

export module Layer;

import Compute;

using namespace Mila::Dnn::Compute;

/// A buffer over any resource, which it makes from an ordinal.
export template <class T, class R> class Layer {
public:
    Layer(int device, std::size_t size) : memory_(device), stream_(device), weights_(size, memory_, stream_) {}

    T roundTrip(T value) {
        const Budget budget("layer", 64 << 20, memory_);
        GrowingBuffer<T, Budget<R>> cache(weights_.size(), budget, stream_);
        cache.resize(weights_.size());
        Scratch scratch(memory_, stream_);
        const auto narrow = scratch.template take<BFloat16>(weights_.size());
        fill(weights_, value, stream_);
        copy(weights_, narrow, stream_);
        copy(narrow, cache, stream_);
        if constexpr (IsHostMemoryResource<R>) {
            stream_.synchronize();
            return cache.view()(1);
        } else {
            return toVector<T>(cache, stream_)[1];
        }
    }

private:
    R memory_;
    Stream stream_;
    TensorBuffer<T, R> weights_;
};

export using Cpu = CpuMemoryResource;
export using Device = CudaDeviceMemoryResource;
export using Pinned = CudaPinnedMemoryResource;
export using Managed = CudaManagedMemoryResource;
