#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <array>
#include <concepts>
#include <cstddef>
#include <limits>
#include <stdexcept>
#include <utility>

namespace Mila::Dnn::Compute {

/// A size for each axis, outermost first. Strides have the same form, and count elements.
template <std::size_t Rank> struct Shape : std::array<std::size_t, Rank> {
    Shape() noexcept : std::array<std::size_t, Rank>{} {}

    /// Throws `std::length_error` for a negative size.
    template <std::integral... Sizes>
        requires(sizeof...(Sizes) == Rank && Rank > 0)
    Shape(Sizes... sizes) : std::array<std::size_t, Rank>{static_cast<std::size_t>(sizes)...} {
        if ((std::cmp_less(sizes, 0) || ...)) {
            throw std::length_error("a tensor's size or stride is negative");
        }
    }
};

template <std::integral... Sizes> Shape(Sizes...) -> Shape<sizeof...(Sizes)>;

namespace Detail {

/// `count * step + base`. Throws `std::length_error` where a pointer difference could not hold it.
inline std::size_t checkedOffset(std::size_t count, std::size_t step, std::size_t base = 0) {
    constexpr auto most = static_cast<std::size_t>(std::numeric_limits<std::ptrdiff_t>::max());
    if (base > most || (step != 0 && count > (most - base) / step)) {
        throw std::length_error("a tensor of this shape has a size that cannot be represented");
    }
    return count * step + base;
}

/// Row-major strides.
template <std::size_t Rank> Shape<Rank> denseStrides(const Shape<Rank>& shape) {
    Shape<Rank> strides;
    std::size_t stride = 1;
    for (std::size_t axis = Rank; axis-- > 0;) {
        strides[axis] = stride;
        stride = checkedOffset(stride, shape[axis] != 0 ? shape[axis] : 1);
    }
    return strides;
}

} // namespace Detail
} // namespace Mila::Dnn::Compute
