#pragma once

#include <Mila/Compute/Tensor/NumberFormats.hpp>

#include <cassert>
#include <climits>
#include <concepts>
#include <cstddef>
#include <initializer_list>

namespace Mila::Dnn::Compute {

/// A number that C++ has no type for. It has no arithmetic of its own; kernels may read it as CUDA's type.
template <class Format, class Word, std::size_t Width = sizeof(Word) * CHAR_BIT> struct EncodedNumber {
    static constexpr std::size_t bit_width = Width;

    EncodedNumber() = default;

    /// The nearest value, and of two the even one.
    template <std::floating_point Real>
    MILA_COMPUTE_ANYWHERE constexpr EncodedNumber(Real value) noexcept
        : bits(static_cast<Word>(Format::encode(static_cast<double>(value)))) {}

    /// An integer gives the bits: `Half{0x3C00}` is 1.
    template <std::integral Bits>
    MILA_COMPUTE_ANYWHERE constexpr explicit EncodedNumber(Bits code) noexcept
        : bits(static_cast<Word>(Width == 4 ? code & 0xF : code)) {}
    template <std::integral Bits>
    MILA_COMPUTE_ANYWHERE constexpr EncodedNumber(std::initializer_list<Bits> code) noexcept
        : EncodedNumber(*code.begin()) {
        assert(code.size() == 1);
    }

    /// The value, exactly.
    MILA_COMPUTE_ANYWHERE constexpr operator float() const noexcept { return Format::decode(bits); }

    /// Two of one type compare by their bits, and one with a float by its value.
    MILA_COMPUTE_ANYWHERE constexpr bool operator==(const EncodedNumber& other) const noexcept {
        return bits == other.bits;
    }
    template <std::floating_point Real> MILA_COMPUTE_ANYWHERE constexpr bool operator==(Real other) const noexcept {
        return Format::decode(bits) == other;
    }

    Word bits;
};

/// These have the layouts of CUDA's `__half`, `__nv_bfloat16` and FP8 types.
using Half = EncodedNumber<Detail::FloatFormat<5, 10, Detail::Specials::infinityAndNan>, std::uint16_t>;
using BFloat16 = EncodedNumber<Detail::FloatFormat<8, 7, Detail::Specials::infinityAndNan>, std::uint16_t>;
using Fp8E4M3 = EncodedNumber<Detail::FloatFormat<4, 3, Detail::Specials::nan>, std::uint8_t>;
using Fp8E5M2 = EncodedNumber<Detail::FloatFormat<5, 2, Detail::Specials::infinityAndNan>, std::uint8_t>;

/// A power of two, which scales a block of small numbers. It has no sign and no zero.
using Fp8E8M0 = EncodedNumber<Detail::PowerFormat, std::uint8_t>;

/// These are packed two to a byte, the first in the low bits.
using Fp4E2M1 = EncodedNumber<Detail::FloatFormat<2, 1, Detail::Specials::none>, std::uint8_t, 4>;
using Int4 = EncodedNumber<Detail::NibbleFormat<-8>, std::uint8_t, 4>;
using UInt4 = EncodedNumber<Detail::NibbleFormat<0>, std::uint8_t, 4>;

/// Whether two of `T` share a byte.
template <class T>
concept IsPacked = T::bit_width < CHAR_BIT;

/// How many bits a `T` takes in a tensor.
template <class T> inline constexpr std::size_t elementBits = IsPacked<T> ? 4 : sizeof(T) * CHAR_BIT;

/// How many bytes `count` elements take.
template <class T> constexpr std::size_t bytesFor(std::size_t count) noexcept {
    return IsPacked<T> ? count / 2 + count % 2 : count * sizeof(T);
}

} // namespace Mila::Dnn::Compute
