#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <cstdint>

namespace Mila::Dnn::Compute::Detail {

/// The constants by which the host and the device convert between float and a type with fewer exponent bits.
/// Those that stand for floats are their bits.
struct SmallFloat {
    [[nodiscard]] constexpr std::uint32_t sign() const noexcept { return 1U << (exponentBits + mantissaBits); }
    [[nodiscard]] constexpr int signShift() const noexcept { return 31 - exponentBits - mantissaBits; }
    [[nodiscard]] constexpr int droppedBits() const noexcept { return 23 - mantissaBits; }

    /// With the last kept bit added too, this carries into the kept bits where a value rounds up.
    [[nodiscard]] constexpr std::uint32_t underHalf() const noexcept { return (1U << (droppedBits() - 1)) - 1; }

    /// What a normal number's exponent gains as a float.
    [[nodiscard]] constexpr std::uint32_t rebias() const noexcept { return (128U - (1U << (exponentBits - 1))) << 23; }
    [[nodiscard]] constexpr std::uint32_t leastNormal() const noexcept { return rebias() + (1U << 23); }

    /// The float whose last bit is worth the least subnormal number. Adding it rounds a value to one of those.
    [[nodiscard]] constexpr std::uint32_t subnormalScale() const noexcept {
        return leastNormal() + (static_cast<std::uint32_t>(droppedBits()) << 23);
    }

    /// Whether a NaN keeps the first bits of its mantissa on the host.
    [[nodiscard]] constexpr bool keepsPayload() const noexcept { return mantissaBits > 3; }

    int exponentBits;
    int mantissaBits;
    std::uint32_t largest; ///< The code of the largest finite value.
    std::uint32_t overflow; ///< What a larger one becomes: infinity, if the type has that.
};

inline constexpr SmallFloat halfFormat{5, 10, 0x7BFF, 0x7C00};
inline constexpr SmallFloat e4m3Format{4, 3, 0x7E, 0x7E};
inline constexpr SmallFloat e5m2Format{5, 2, 0x7B, 0x7C};

} // namespace Mila::Dnn::Compute::Detail
