#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <array>
#include <concepts>
#include <cstddef>
#include <limits>
#include <stdexcept>
#include <utility>
#include <vector>

namespace Mila::Dnn::Compute {

namespace Detail {

template <std::integral Size> std::size_t checkedSize(Size size) {
    if (std::cmp_less(size, 0)) {
        throw std::length_error("a tensor's size or stride is negative");
    }
    return static_cast<std::size_t>(size);
}

/// A tensor of integers is none, though it has the same calls.
template <class Sizes>
concept IsListOfSizes = requires(const Sizes& sizes) {
    std::size(sizes);
    requires std::integral<std::remove_cvref_t<decltype(*std::data(sizes))>>;
} && !requires(const Sizes& sizes) { sizes.view(); };

template <class Size, std::size_t Count>
std::integral_constant<std::size_t, Count> countOf(const std::array<Size, Count>&);

template <bool Matches> consteval bool checkRank() {
    static_assert(Matches, "The number of sizes is not the tensor's rank, which is 1 unless it is given: write "
                           "TensorBuffer<float, R, 2> for two axes");
    return true;
}

/// False only where the type itself gives another number.
template <class Sizes, std::size_t Rank>
inline constexpr bool mayHaveSize = [] {
    if constexpr (requires(const Sizes& sizes) { countOf(sizes); }) {
        return decltype(countOf(std::declval<Sizes>()))::value == Rank;
    } else {
        return !std::is_array_v<Sizes> || std::extent_v<Sizes> == Rank;
    }
}();

} // namespace Detail

/// A size for each axis, outermost first. Strides have the same form, and count elements.
template <std::size_t Rank> struct Shape : std::array<std::size_t, Rank> {
    Shape() noexcept : std::array<std::size_t, Rank>{} {}

    /// Throws `std::length_error` for a negative size.
    template <std::integral... Sizes>
        requires(sizeof...(Sizes) > 0)
    Shape(Sizes... sizes) : Shape() {
        static_assert(Detail::checkRank<sizeof...(Sizes) == Rank>());
        std::size_t* next = this->data();
        ((*next++ = Detail::checkedSize(sizes)), ...);
    }

    /// From an array, a span or a vector. Throws `std::invalid_argument` unless it has `Rank` sizes.
    template <Detail::IsListOfSizes Sizes> Shape(const Sizes& sizes) : Shape() {
        static_assert(Detail::checkRank<Detail::mayHaveSize<Sizes, Rank>>());
        if (std::size(sizes) != Rank) {
            throw std::invalid_argument("the number of sizes is not the tensor's rank");
        }
        for (std::size_t axis = 0; axis != Rank; ++axis) {
            (*this)[axis] = Detail::checkedSize(std::data(sizes)[axis]);
        }
    }
};

template <std::integral... Sizes> Shape(Sizes...) -> Shape<sizeof...(Sizes)>;
template <std::integral Size, std::size_t Rank> Shape(const std::array<Size, Rank>&) -> Shape<Rank>;
template <std::integral Size, std::size_t Rank>
Shape(const Size (&)[Rank]) -> Shape<Rank>; // NOLINT(modernize-avoid-c-arrays)

/// The same, with a rank that is chosen at run time.
struct AnyShape : std::vector<std::size_t> {
    AnyShape() = default;

    /// Throws `std::length_error` for a negative size.
    template <std::integral... Sizes>
        requires(sizeof...(Sizes) > 0)
    AnyShape(Sizes... sizes) : vector{Detail::checkedSize(sizes)...} {}

    template <Detail::IsListOfSizes Sizes> AnyShape(const Sizes& sizes) : vector(std::size(sizes)) {
        for (std::size_t axis = 0; axis != size(); ++axis) {
            (*this)[axis] = Detail::checkedSize(std::data(sizes)[axis]);
        }
    }
};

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
template <class Sizes> Sizes denseStrides(const Sizes& shape) {
    Sizes strides = shape;
    std::size_t stride = 1;
    for (std::size_t axis = shape.size(); axis-- > 0;) {
        strides[axis] = stride;
        stride = checkedOffset(stride, shape[axis] != 0 ? shape[axis] : 1);
    }
    return strides;
}

} // namespace Detail
} // namespace Mila::Dnn::Compute
