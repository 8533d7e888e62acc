// Conversion between the floating-point types on the host, with the bits that PyTorch gives there.
//
// Each element passes through float, which holds all the others exactly. The rules have no branches, so that the
// compiler makes vector code of them.
#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/Once.hpp>
#include <Mila/Compute/Platform/Processor.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Tensor/SmallFloat.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

#include <cfenv>
#include <cstring>
#include <numeric>
#include <span>

namespace Mila::Dnn::Compute::Detail {
namespace {

using Word32 = std::uint32_t;

constexpr Word32 floatSign = 0x80000000;
constexpr Word32 floatInfinity = 0x7F800000;
constexpr Word32 floatQuiet = 0x00400000;

Word32 choose(bool first, Word32 one, Word32 other) noexcept {
    const Word32 mask = 0U - Word32{first};
    return (one & mask) | (other & ~mask);
}

/// Magnitudes are below 2^31, and vectors compare signed numbers.
bool below(Word32 one, Word32 other) noexcept {
    return static_cast<std::int32_t>(one) < static_cast<std::int32_t>(other);
}

Word32 sumOfFloats(Word32 one, Word32 other) noexcept {
    return std::bit_cast<Word32>(std::bit_cast<float>(one) + std::bit_cast<float>(other));
}

template <SmallFloat Format> Word32 widen(Word32 code) noexcept {
    const Word32 magnitude = code & (Format.sign() - 1);
    const Word32 shifted = magnitude << Format.droppedBits();
    const Word32 subnormal = sumOfFloats(Format.subnormalScale() + magnitude, Format.subnormalScale() | floatSign);
    const Word32 special = shifted | floatInfinity | choose(below(Format.overflow, magnitude), floatQuiet, 0);
    const Word32 finite = choose(below(magnitude, 1U << Format.mantissaBits), subnormal, shifted + Format.rebias());
    return (code & Format.sign()) << Format.signShift() | choose(below(Format.largest, magnitude), special, finite);
}

template <SmallFloat Format> Word32 narrow(Word32 bits) noexcept {
    constexpr int dropped = Format.droppedBits();
    const Word32 magnitude = bits & ~floatSign;
    const Word32 normal = (magnitude - Format.rebias() + Format.underHalf() + (magnitude >> dropped & 1)) >> dropped;
    const Word32 subnormal = sumOfFloats(magnitude, Format.subnormalScale()) - Format.subnormalScale();
    const Word32 nan =
        Format.keepsPayload() ? Format.overflow | ((magnitude | floatQuiet) & 0x7FFFFF) >> dropped : Format.sign() - 1;
    const Word32 finite = choose(below(magnitude, Format.leastNormal()), subnormal, std::min(normal, Format.overflow));
    return (bits & floatSign) >> Format.signShift() | choose(below(floatInfinity, magnitude), nan, finite);
}

Word32 narrowToBFloat16(Word32 bits, Word32 nan) noexcept {
    return (below(floatInfinity, bits & ~floatSign) ? nan << 16 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

/// Neither side need be aligned.
template <class From, class To, class Rule>
void mapWords(const std::byte* MILA_COMPUTE_RESTRICT from, std::byte* MILA_COMPUTE_RESTRICT to, std::size_t count,
              Rule rule) noexcept {
    for (std::size_t index = 0; index < count; ++index) {
        From word = 0;
        std::memcpy(&word, from + index * sizeof(From), sizeof word);
        const auto result = static_cast<To>(rule(word));
        std::memcpy(to + index * sizeof(To), &result, sizeof result);
    }
}

/// The ways between float and 16 bits for which some processors have quicker code.
struct PlainHalves {
    static void toFloat(const std::byte* from, std::byte* to, std::size_t count) noexcept {
        mapWords<std::uint16_t, Word32>(from, to, count, [](Word32 code) { return widen<halfFormat>(code); });
    }
    static void fromFloat(const std::byte* from, std::byte* to, std::size_t count) noexcept {
        mapWords<Word32, std::uint16_t>(from, to, count, [](Word32 bits) { return narrow<halfFormat>(bits); });
    }
    static void toBFloat(const std::byte* from, std::byte* to, std::size_t count, std::uint16_t nan) noexcept {
        mapWords<Word32, std::uint16_t>(from, to, count, [nan](Word32 bits) { return narrowToBFloat16(bits, nan); });
    }
};

template <class Halves>
void toFloats(ElementType type, const std::byte* from, std::byte* to, std::size_t count) noexcept {
    if (type == ElementType::float16) {
        Halves::toFloat(from, to, count);
    } else if (type == ElementType::bfloat16) {
        mapWords<std::uint16_t, Word32>(from, to, count, [](Word32 code) { return code << 16; });
    } else if (type == ElementType::fp8E4M3) {
        mapWords<std::uint8_t, Word32>(from, to, count, [](Word32 code) { return widen<e4m3Format>(code); });
    } else {
        mapWords<std::uint8_t, Word32>(from, to, count, [](Word32 code) { return widen<e5m2Format>(code); });
    }
}

template <class Halves>
void fromFloats(const Conversion& whole, const std::byte* from, std::byte* to, std::size_t count) noexcept {
    if (whole.toType == ElementType::float16) {
        Halves::fromFloat(from, to, count);
    } else if (whole.toType == ElementType::bfloat16) {
        // PyTorch has both kinds of NaN.
        Halves::toBFloat(from, to, count, whole.fromType == ElementType::float32 ? 0xFFFF : 0x7FC0);
    } else if (whole.toType == ElementType::fp8E4M3) {
        mapWords<Word32, std::uint8_t>(from, to, count, [](Word32 bits) { return narrow<e4m3Format>(bits); });
    } else {
        mapWords<Word32, std::uint8_t>(from, to, count, [](Word32 bits) { return narrow<e5m2Format>(bits); });
    }
}

template <class Halves> void convertWith(const Conversion& conversion) noexcept {
    const auto [from, fromType, to, toType, count] = conversion;
    if (fromType == ElementType::float32) {
        return fromFloats<Halves>(conversion, from, to, count);
    }
    if (toType == ElementType::float32) {
        return toFloats<Halves>(fromType, from, to, count);
    }
    constexpr std::size_t batch = 512;
    alignas(64) std::array<std::byte, batch * sizeof(float)> floats; // NOLINT(cppcoreguidelines-pro-type-member-init)
    const auto bytesOf = [](ElementType type) { return type <= ElementType::bfloat16 ? 2U : 1U; };
    for (std::size_t at = 0; at < count; at += batch) {
        toFloats<Halves>(fromType, from + at * bytesOf(fromType), floats.data(), std::min(batch, count - at));
        fromFloats<Halves>(conversion, floats.data(), to + at * bytesOf(toType), std::min(batch, count - at));
    }
}

struct VectorHalves {
    static void toFloat(const std::byte* from, std::byte* to, std::size_t count) noexcept {
        const std::size_t done = halvesToFloats(from, to, count);
        PlainHalves::toFloat(from + 2 * done, to + 4 * done, count - done);
    }
    static void fromFloat(const std::byte* from, std::byte* to, std::size_t count) noexcept {
        const std::size_t done = floatsToHalves(from, to, count);
        PlainHalves::fromFloat(from + 4 * done, to + 2 * done, count - done);
    }
    static void toBFloat(const std::byte* from, std::byte* to, std::size_t count, std::uint16_t nan) noexcept {
        const std::size_t done = floatsToBFloats(from, to, count, nan);
        PlainHalves::toBFloat(from + 4 * done, to + 2 * done, count - done, nan);
    }
};

[[MILA_COMPUTE_WIDE_THROUGHOUT]] void convertWithWideVectors(const Conversion& conversion) noexcept {
    convertWith<VectorHalves>(conversion);
}

void calculate(const Conversion& conversion) noexcept {
    // Sums of floats round the subnormal results.
    const int rounding = std::fegetround();
    const auto setRounding = [rounding](int mode) {
        if (rounding != FE_TONEAREST) {
            std::fesetround(mode);
        }
    };
    setRounding(FE_TONEAREST);
    const ScopeExit atEnd([&] { setRounding(rounding); });
    (hasWideVectors() ? convertWithWideVectors : convertWith<PlainHalves>)(conversion);
}

/// From 16 bits to 8, a table of all the results is quicker than vectors of floats.
template <ElementType From, ElementType To> void lookUp(const Conversion& conversion) noexcept {
    static constinit std::array<std::byte, 1 << 16> results{};
    static constinit Once made;
    made.run([] {
        std::array<std::uint16_t, 256> codes{};
        for (std::size_t first = 0; first < results.size(); first += codes.size()) {
            std::iota(codes.begin(), codes.end(), static_cast<std::uint16_t>(first));
            calculate({std::as_bytes(std::span(codes)).data(), From, &results[first], To, codes.size()});
        }
    });
    mapWords<std::uint16_t, std::byte>(conversion.from, conversion.to, conversion.count,
                                       [](std::uint16_t code) { return results[code]; });
}

template <ElementType To> void toEightBits(const Conversion& conversion) noexcept {
    using enum ElementType;
    (conversion.fromType == float16    ? lookUp<float16, To>
     : conversion.fromType == bfloat16 ? lookUp<bfloat16, To>
                                       : calculate)(conversion);
}

} // namespace

void convertHere(const Conversion& conversion) noexcept {
    assert(isConvertible(conversion.fromType) && isConvertible(conversion.toType) &&
           conversion.fromType != conversion.toType);
    using enum ElementType;
    (conversion.toType == fp8E4M3   ? toEightBits<fp8E4M3>
     : conversion.toType == fp8E5M2 ? toEightBits<fp8E5M2>
                                    : calculate)(conversion);
}

} // namespace Mila::Dnn::Compute::Detail
