// What conversion must give, on the host and on a device. The reference is the scalar types' own rounding.
#pragma once

#include <Support/Basics.hpp>

#include <cstring>

inline constexpr std::array convertibleTypes{ElementType::float32, ElementType::float16, ElementType::bfloat16,
                                             ElementType::fp8E4M3, ElementType::fp8E5M2};

template <class Visitor> void forEachConvertible(const Visitor& visit) {
    std::apply([&](auto... each) { (visit(each), ...); }, std::tuple<float, Half, BFloat16, Fp8E4M3, Fp8E5M2>());
}

/// Every value of a small type. Of float, each that lies beside a value or a tie of the others, and random ones.
template <class T> std::vector<T> conversionSources() {
    std::vector<T> values;
    if constexpr (std::same_as<T, float>) {
        std::mt19937 random(5);
        for (std::uint32_t high = 0; high < 1U << 16; ++high) {
            for (const std::uint32_t low : {0U, 1U, 0x0FFFU, 0x1000U, 0x1001U, 0x3000U, 0x7FFFU, 0x8000U, 0x8001U,
                                            0xFFFFU, static_cast<std::uint32_t>(random() >> 16)}) {
                values.push_back(std::bit_cast<float>(high << 16 | low));
            }
        }
    } else {
        for (unsigned code = 0; code < 1U << T::bit_width; ++code) {
            values.emplace_back(code);
        }
    }
    values.push_back(values[7]); // So that the last vector is not full.
    return values;
}

template <class From, class To> void expectConverted(std::span<const From> sources, std::span<const To> results) {
    ASSERT_EQ(sources.size(), results.size());
    std::size_t wrong = 0;
    for (std::size_t index = 0; index < sources.size(); ++index) {
        const float value = sources[index];
        const To wanted = value;
        const bool same = std::bit_cast<std::array<std::byte, sizeof(To)>>(results[index]) ==
                          std::bit_cast<std::array<std::byte, sizeof(To)>>(wanted);
        if (!(std::isnan(value) ? std::isnan(static_cast<float>(results[index])) : same) && wrong++ == 0) {
            ADD_FAILURE() << elementTypeOf<From> << " " << value << " became " << elementTypeOf<To> << " "
                          << static_cast<float>(results[index]);
        }
    }
    EXPECT_EQ(wrong, 0U);
}

/// Each pair of types within one kind of memory, from aligned elements and from others.
inline void expectEveryConversion(MemoryKind kind, const StreamRef& stream) {
    forEachConvertible([&]<class From>(From /*type*/) {
        const auto sources = conversionSources<From>();
        AnyTensor from(elementTypeOf<From>, sources.size(), kind, stream);
        copy(sources, from, stream);
        forEachConvertible([&]<class To>(To /*type*/) {
            for (const std::size_t first : {0U, 3U}) {
                AnyTensor to(elementTypeOf<To>, sources.size() - first, kind, stream);
                copy(from.slice(0, first, to.size()), to, stream);
                expectConverted<From, To>(std::span(sources).subspan(first), toVector<To>(to, stream));
            }
        });
    });
}

/// From a transposed view into every other row of a larger tensor, whose rest must stay.
inline void expectStridedConversion(const AnyResource& source, const AnyResource& target, const StreamRef& stream) {
    AnyTensor from(ElementType::float32, {3, 2}, source, stream);
    AnyTensor to(ElementType::bfloat16, {2, 2, 3}, target, stream);
    copy(std::array{1.F, 2.F, 3.F, 4.F, 5.F, 6.F}, from, stream);
    fill(to, -1, stream);
    copy(from.view().transposed(), to.select(1, 1), stream);
    EXPECT_THAT(toVector<float>(to, stream), testing::ElementsAre(-1, -1, -1, 1, 3, 5, -1, -1, -1, 2, 4, 6));
}

/// Into the very memory that it reads.
inline void expectConversionInPlace(MemoryKind kind, const StreamRef& stream) {
    constexpr std::size_t count = 5000;
    std::vector<float> values(count);
    std::ranges::generate(values, [next = 0]() mutable { return static_cast<float>(next++ % 1000); });
    AnyTensor wide(ElementType::float32, count, kind, stream);
    const AnyView narrow(wide.data(), ElementType::float16, kind, count);
    copy(values, narrow, stream);
    copy(narrow, wide, stream);
    EXPECT_EQ(toVector<float>(wide, stream), values);
}
