// How values become the bits of the small number types, and back.
#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>

#include <cstdint>

namespace Mila::Dnn::Compute::Detail {

/// `value` without its last `bits` bits, rounded to the nearest, and a tie to even.
MILA_COMPUTE_ANYWHERE constexpr std::uint64_t shiftRounding(std::uint64_t value, int bits) noexcept {
    return bits > 62 ? 0 : (value + (std::uint64_t{1} << (bits - 1)) - 1 + (value >> bits & 1)) >> bits;
}

/// What the highest codes of a format mean.
enum class Specials : std::uint8_t { infinityAndNan, nan, none };

/// A sign, an exponent and a mantissa, with subnormal numbers. A format without infinity stops at its largest value.
template <int ExponentBits, int MantissaBits, Specials Highest> struct FloatFormat {
    static constexpr unsigned sign = 1U << (ExponentBits + MantissaBits);
    static constexpr unsigned one = 1U << MantissaBits; ///< The mantissa's hidden bit.
    static constexpr unsigned largest = Highest == Specials::infinityAndNan ? sign - one - 1
                                        : Highest == Specials::nan          ? sign - 2
                                                                            : sign - 1;
    static constexpr int leastExponent = 2 - (1 << (ExponentBits - 1));

    MILA_COMPUTE_ANYWHERE static constexpr unsigned encode(double value) noexcept {
        constexpr std::uint64_t doubleOne = std::uint64_t{1} << 52;
        const auto word = bitCast<std::uint64_t>(value);
        const std::uint64_t magnitude = word << 1 >> 1;
        if (magnitude > 0x7FF * doubleOne) {
            return sign - 1;
        }
        const int exponent = static_cast<int>(magnitude >> 52) - 1023;
        const int subnormalBy = exponent < leastExponent ? leastExponent - exponent : 0;
        // A mantissa that rounds up past its range carries into the exponent.
        const std::uint64_t code =
            (static_cast<std::uint64_t>(exponent + subnormalBy - leastExponent) << MantissaBits) +
            shiftRounding(magnitude % doubleOne + doubleOne, 52 - MantissaBits + subnormalBy);
        const unsigned most = largest + (Highest == Specials::infinityAndNan ? 1 : 0);
        return (word != magnitude ? sign : 0) | (code < most ? static_cast<unsigned>(code) : most);
    }

    MILA_COMPUTE_ANYWHERE static constexpr float decode(unsigned bits) noexcept {
        const unsigned code = bits & (sign - 1);
        const bool infinite = Highest == Specials::infinityAndNan && code == largest + 1;
        float magnitude = bitCast<float>(infinite ? 0x7F800000U : 0x7FC00000U);
        if (code <= largest) {
            const unsigned steps = code < one ? 0 : code / one - 1;
            const int power = leastExponent + static_cast<int>(steps) - MantissaBits;
            magnitude = static_cast<float>((code - steps * one) *
                                           bitCast<double>(static_cast<std::uint64_t>(power + 1023) << 52));
        }
        return (bits & sign) != 0 ? -magnitude : magnitude;
    }
};

/// The powers of two from -127 to 127, and NaN. A value's sign is ignored, and others stop at the ends.
struct PowerFormat {
    static constexpr unsigned nan = 0xFF;

    MILA_COMPUTE_ANYWHERE static constexpr unsigned encode(double value) noexcept {
        const std::uint64_t magnitude = bitCast<std::uint64_t>(value) << 1 >> 1;
        const int code = static_cast<int>(shiftRounding(magnitude, 52)) - 1023 + 127;
        return magnitude > std::uint64_t{0x7FF} << 52 ? nan
               : code < 0                             ? 0
               : code > 254                           ? 254
                                                      : static_cast<unsigned>(code);
    }

    MILA_COMPUTE_ANYWHERE static constexpr float decode(unsigned bits) noexcept {
        return bitCast<float>(bits == nan ? 0x7FC00000U : bits == 0 ? 1U << 22 : bits << 23);
    }
};

/// Sixteen whole numbers from `Least` on, in two's complement. Others stop at the ends, and NaN becomes zero.
template <int Least> struct NibbleFormat {
    MILA_COMPUTE_ANYWHERE static constexpr unsigned encode(double value) noexcept {
        const double within = value < Least ? Least : value > Least + 15 ? Least + 15 : value >= Least ? value : 0;
        const int below = static_cast<int>(within) - (within < static_cast<int>(within) ? 1 : 0);
        const bool up = within > below + 0.5 || (within == below + 0.5 && below % 2 != 0);
        return static_cast<unsigned>(below + (up ? 1 : 0)) & 0xFU;
    }

    MILA_COMPUTE_ANYWHERE static constexpr float decode(unsigned bits) noexcept {
        return static_cast<float>(((static_cast<int>(bits) - Least) & 0xF) + Least);
    }
};

} // namespace Mila::Dnn::Compute::Detail
