#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>

namespace Mila::Dnn::Compute {

/// The bits of a number that C++ has no type for. It has no arithmetic; kernels read it as CUDA's type.
template <class Format, class Word, std::size_t Width = sizeof(Word) * CHAR_BIT> struct EncodedNumber {
    static constexpr std::size_t bit_width = Width;
    Word bits;
    bool operator==(const EncodedNumber&) const = default;
};

/// These have the layouts of CUDA's `__half`, `__nv_bfloat16` and FP8 types.
using Half = EncodedNumber<struct HalfFormat, std::uint16_t>;
using BFloat16 = EncodedNumber<struct BFloat16Format, std::uint16_t>;
using Fp8E4M3 = EncodedNumber<struct Fp8E4M3Format, std::uint8_t>;
using Fp8E5M2 = EncodedNumber<struct Fp8E5M2Format, std::uint8_t>;

/// These are packed two to a byte, the first in the low bits.
using Fp4E2M1 = EncodedNumber<struct Fp4E2M1Format, std::uint8_t, 4>;
using Int4 = EncodedNumber<struct Int4Format, std::uint8_t, 4>;
using UInt4 = EncodedNumber<struct UInt4Format, std::uint8_t, 4>;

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
