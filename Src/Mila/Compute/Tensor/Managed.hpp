#pragma once

#include <Mila/Compute/Tensor/AnyView.hpp>

namespace Mila::Dnn::Compute {

/// Stands for the host where a device ordinal is asked for.
inline constexpr int onHost = -1;

/// As `cudaMemoryAdvise`. Advice stays with the pages after a free, until it is withdrawn or they are trimmed.
enum class Advice : std::uint8_t {
    readMostly = 1,
    notReadMostly,
    preferredLocation,
    noPreferredLocation,
    accessedBy,
    notAccessedBy
};

namespace Detail {

void prefetchBytes(const void* memory, std::size_t bytes, int device, const StreamRef& stream);
void adviseBytes(const void* memory, std::size_t bytes, Advice advice, int device);

} // namespace Detail

/// Moves the tensor's pages to a device, or `onHost`. Where the traits or the device rule that out, it does nothing.
template <IsStaticTensor Tensor> void prefetch(const Tensor& tensor, int device, const StreamRef& stream = {}) {
    const auto view = tensor.view();
    using Traits = MemoryResourceTraits<typename decltype(view)::Resource>;
    if constexpr (Traits::is_cuda_resource && Traits::supports_prefetching) {
        if (view.size() != 0) {
            view.owner().use(stream);
            Detail::prefetchBytes(view.data(), view.spannedBytes(), device, stream);
        }
    }
}

/// Advises the driver on the tensor's pages. Where the traits or the device rule that out, it does nothing.
template <IsStaticTensor Tensor> void advise(const Tensor& tensor, Advice advice, int device) {
    const auto view = tensor.view();
    using Traits = MemoryResourceTraits<typename decltype(view)::Resource>;
    if constexpr (Traits::is_cuda_resource && Traits::supports_memory_advise) {
        if (view.size() != 0) {
            Detail::adviseBytes(view.data(), view.spannedBytes(), advice, device);
        }
    }
}

/// The same two where the kind of memory is known only at run time.
void prefetch(const AnyView& view, int device, const StreamRef& stream = {});
void advise(const AnyView& view, Advice advice, int device);

} // namespace Mila::Dnn::Compute
