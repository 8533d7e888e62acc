#pragma once

#include <Mila/Compute/Tensor/AnyTensor.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

namespace Mila::Dnn::Compute {
namespace Detail {

/// A `std::vector`, a `std::span` or an array.
template <class T>
concept IsHostRange = !IsTensor<T> && requires(T& range) {
    std::data(range);
    std::size(range);
};

template <class T>
concept IsCopyable = IsTensor<T> || IsHostRange<T>;

template <class T, class R, std::size_t Rank> void checkWritable(const TensorView<T, R, Rank>& /*view*/) {
    static_assert(!std::is_const_v<T>, "The destination is const");
    static_assert(memoryKindOf<R> != MemoryKind::foreign || CopiesFromHost<R>,
                  "Memory that neither the host nor CUDA can reach needs a static copyFromHost(to, from, bytes)");
}

template <class T, class R, std::size_t Rank> void checkReadable(const TensorView<T, R, Rank>& /*view*/) {
    static_assert(memoryKindOf<R> != MemoryKind::foreign || CopiesToHost<R>,
                  "Memory that neither the host nor CUDA can reach needs a static copyToHost(to, from, bytes)");
}

// AnyCopy.cpp
void checkWritable(const AnyView& view);
inline void checkReadable(const AnyView& /*view*/) noexcept {}
[[noreturn]] void refuseShapes(const AnyShape& from, const AnyShape& to);
void copyAny(const AnyView& from, const AnyView& to, const StreamRef& stream);

template <class T, class R, std::size_t Rank> Bytes memoryOf(const TensorView<T, R, Rank>& view) noexcept {
    return Bytes::of<R>(view.data());
}
inline Bytes memoryOf(const AnyView& view) noexcept { return view.memory(); }

/// Between views of one element type.
template <class From, class To>
void copyElements(const From& from, const To& to, std::size_t bits, const StreamRef& stream) {
    if (from.shape() != to.shape()) {
        refuseShapes(from.shape(), to.shape());
    }
    if (to.size() != 0) {
        const auto plan = CopyPlan::between(from, to, bits);
        prepareUse(memoryOf(from), from.owner(), stream);
        prepareUse(memoryOf(to), to.owner(), stream);
        copyBytes(memoryOf(from), memoryOf(to), plan, stream);
    }
}

/// One side of a copy as a view. A range takes the shape of the other side.
template <class Side, class Other> decltype(auto) viewForCopy(Side& side, [[maybe_unused]] Other& other) {
    if constexpr (IsTensor<Side>) {
        return side.view();
    } else {
        using T = std::remove_pointer_t<decltype(std::data(side))>;
        static_assert(!IsPacked<T>,
                      "Packed elements share their bytes, which those of a range do not: use a TensorView");
        const TensorView<T, CpuMemoryResource> flat(std::data(side), std::size(side));
        if constexpr (!IsTensor<Other>) {
            return flat;
        } else {
            const auto& like = other.view();
            if (flat.size() != like.size()) {
                refuseShapes(flat.shape(), like.shape());
            }
            if constexpr (IsStaticTensor<Other>) {
                return flat.reshaped(like.shape());
            } else {
                return AnyView(flat).reshaped(like.shape());
            }
        }
    }
}

struct Copy {
    template <IsCopyable From, IsCopyable To>
    void operator()(const From& from, To&& to, const StreamRef& stream = {}) const {
        const auto& source = viewForCopy(from, to);
        const auto& target = viewForCopy(to, from);
        using Source = std::remove_cvref_t<decltype(source)>;
        using Target = std::remove_cvref_t<decltype(target)>;
        checkReadable(source);
        checkWritable(target);
        if constexpr (!IsStaticTensor<Source> || !IsStaticTensor<Target>) {
            copyAny(source, target, stream);
        } else if constexpr (Source::rank != Target::rank) {
            static_assert(Source::rank == Target::rank, "A copy needs tensors of one rank: use reshaped");
        } else if constexpr (std::same_as<typename Source::value_type, typename Target::value_type>) {
            copyElements(source, target, elementBits<typename Target::value_type>, stream);
        } else {
            constexpr bool converts =
                IsConvertible<typename Source::value_type> && IsConvertible<typename Target::value_type>;
            static_assert(converts, "A copy converts only between float, Half, BFloat16, Fp8E4M3 and Fp8E5M2");
            if constexpr (converts) {
                copyAny(source, target, stream);
            }
        }
    }
};

struct Fill {
    template <IsStaticTensor To>
    void operator()(To&& to, typename std::remove_cvref_t<decltype(to.view())>::value_type value,
                    const StreamRef& stream = {}) const {
        set(to.view(), value, stream);
    }

    /// Throws `std::out_of_range` for a value that a type of whole numbers does not have.
    template <IsTensor To, class Number>
        requires(!IsStaticTensor<To> && std::convertible_to<Number, double>)
    void operator()(To&& to, Number value, const StreamRef& stream = {}) const {
        const AnyView& target = to.view();
        withElementType(target.type(),
                        [&]<class T>(std::type_identity<T>) { set(target, elementFrom<T>(value), stream); });
    }

private:
    template <class T, class Number> static T elementFrom(Number value) {
        const auto real = static_cast<double>(value);
        if constexpr (std::integral<T> || std::same_as<T, Int4> || std::same_as<T, UInt4>) {
            if constexpr (!std::integral<T>) {
                if (T(real) == real) {
                    return T(real);
                }
            } else if constexpr (std::integral<Number>) {
                const auto element = static_cast<T>(value);
                if (std::cmp_equal(+element, +value)) {
                    return element;
                }
            } else if (real >= static_cast<double>(std::numeric_limits<T>::min()) &&
                       real < static_cast<double>(std::numeric_limits<T>::max()) + 1 &&
                       static_cast<double>(static_cast<T>(real)) == real) {
                return static_cast<T>(real);
            }
            throw std::out_of_range("the tensor's elements cannot hold the value that it is to be filled with");
        } else {
            return T(real);
        }
    }

    template <class View, class T> static void set(const View& target, T value, const StreamRef& stream) {
        checkWritable(target);
        if (target.size() == 0) {
            return;
        }
        if constexpr (IsPacked<T>) {
            value.bits = static_cast<std::uint8_t>((value.bits & 0xFU) * 0x11U);
        }
        const auto plan = CopyPlan::between(target, target, elementBits<T>);
        prepareUse(memoryOf(target), target.owner(), stream);
        fillBytes(memoryOf(target), std::as_bytes(std::span(&value, 1)), plan, stream);
    }
};

} // namespace Detail

// These are objects, so that a tensor of `std::byte` does not bring `std::copy` and `std::fill` into the call.

/// `copy(from, to, stream)` copies elements between tensors of one shape, in any two kinds of memory. They may overlap.
/// It converts between the types that are `isConvertible`. Either side may be a `std::vector`, a `std::span` or an
/// array, with as many elements as the other.
///
/// The copy is ordered on `stream`; with none, it follows all earlier work and has ended on return.
/// Either buffer may be dropped at once. A pageable source may be changed, and a pageable destination
/// read, on return.
inline constexpr Detail::Copy copy;

/// `fill(to, value, stream)` sets every element of a tensor. It is ordered as `copy` is.
inline constexpr Detail::Fill fill;

/// A tensor's elements in row-major order, as `T`. It is ordered as `copy` is.
template <class T, IsTensor From>
[[nodiscard]] std::vector<T> toVector(const From& from, const StreamRef& stream = {}) {
    if constexpr (std::same_as<T, bool>) { // Its vector packs them.
        TensorBuffer<bool, CpuMemoryResource> elements(from.view().size());
        copy(from, std::span(elements.data(), elements.size()), stream);
        return std::vector<bool>(elements.begin(), elements.end()); // Braces would make bools of the pointers.
    } else {
        std::vector<T> elements(from.view().size());
        copy(from, elements, stream);
        return elements;
    }
}

} // namespace Mila::Dnn::Compute
