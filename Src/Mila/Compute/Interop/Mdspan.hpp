// Views as CCCL's `mdspan`, and back.
#pragma once

#include <Mila/Compute/Tensor/TensorView.hpp>

#include <cuda/std/array>
#include <cuda/std/mdspan>

namespace Mila::Dnn::Compute {

/// The same elements. An `mdspan` does not know whether the host may touch them.
template <class T, class R, std::size_t Rank>
    requires(!IsPacked<T>)
auto toMdspan(const TensorView<T, R, Rank>& view) {
    cuda::std::array<std::size_t, Rank> shape{};
    cuda::std::array<std::size_t, Rank> strides{};
    for (std::size_t axis = 0; axis != Rank; ++axis) {
        shape[axis] = view.extent(axis);
        strides[axis] = view.stride(axis);
    }
    using Extents = cuda::std::dextents<std::size_t, Rank>;
    return cuda::std::mdspan<T, Extents, cuda::std::layout_stride>(
        view.data(), cuda::std::layout_stride::mapping<Extents>(Extents(shape), strides));
}

/// A view of any strided `mdspan`, CCCL's or the standard's, whose elements are in `R`'s kind of memory.
template <class R, class Mdspan>
    requires(Mdspan::is_always_strided())
auto fromMdspan(const Mdspan& span) {
    Shape<Mdspan::rank()> shape;
    Shape<Mdspan::rank()> strides;
    for (std::size_t axis = 0; axis != Mdspan::rank(); ++axis) {
        shape[axis] = static_cast<std::size_t>(span.extent(axis));
        strides[axis] = static_cast<std::size_t>(span.stride(axis));
    }
    return TensorView<typename Mdspan::element_type, R, Mdspan::rank()>(span.data_handle(), shape, strides);
}

} // namespace Mila::Dnn::Compute
