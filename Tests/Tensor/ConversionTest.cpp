#include <Support/UserResources.hpp>
#include <Tensor/ConversionSuite.hpp>

#include <cfenv>

namespace InConversionTest {

template <class To, class From> To converted(From value) {
    std::array<To, 17> results{}; // Both the vector code and that for the rest.
    copy(std::vector<From>(results.size(), value), results);
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison)
    EXPECT_EQ(std::memcmp(&results.front(), &results.back(), sizeof(To)), 0);
    return results.front();
}

TEST(Conversion, EverySmallValueAndEveryTieOfFloatRoundsToTheNearest) { expectEveryConversion(MemoryKind::cpu, {}); }

TEST(Conversion, NanHasTheBitsThatPyTorchGivesOnTheHost) {
    const auto nan = std::bit_cast<float>(0xFFA12345U);
    EXPECT_EQ(converted<Half>(nan).bits, 0xFF09);
    EXPECT_EQ(converted<BFloat16>(nan).bits, 0xFFFF);
    EXPECT_EQ(converted<Fp8E4M3>(nan).bits, 0xFF);
    EXPECT_EQ(converted<Fp8E5M2>(nan).bits, 0xFF);
    EXPECT_EQ(converted<BFloat16>(Half{0xFD55}).bits, 0x7FC0);
    EXPECT_EQ(std::bit_cast<std::uint32_t>(converted<float>(Half{0xFD55})), 0xFFEAA000U);
    EXPECT_EQ(std::bit_cast<std::uint32_t>(converted<float>(Fp8E4M3{0xFF})), 0xFFF00000U);
    EXPECT_EQ(converted<Half>(Fp8E5M2{0x7D}).bits, 0x7F00);
}

TEST(Conversion, AMixedRunGivesTheBitsThatEachValueDoesAlone) {
    std::mt19937 random(3);
    std::vector<float> floats(4099);
    std::ranges::generate(floats, [&random] {
        const auto bits = static_cast<std::uint32_t>(random());
        return std::bit_cast<float>(random() % 4 == 0 ? bits | 0x7F800000 : bits); // A quarter are NaN.
    });
    std::vector<BFloat16> run(floats.size());
    copy(floats, run);
    for (std::size_t index = 0; index < floats.size(); ++index) {
        ASSERT_EQ(run[index].bits, converted<BFloat16>(floats[index]).bits) << index;
    }
}

TEST(Conversion, DoesNotDependOnTheThreadsRoundingMode) {
    ASSERT_EQ(std::fesetround(FE_UPWARD), 0);
    const auto least = converted<Fp8E4M3>(0.002F);
    EXPECT_EQ(std::fegetround(), FE_UPWARD);
    std::fesetround(FE_TONEAREST);
    EXPECT_EQ(least.bits, 1);
}

TEST(Conversion, TakesStridesOverlapAndAUsersDevice) {
    ForeignResource foreign;
    expectStridedConversion(MemoryKind::cpu, MemoryKind::cpu, {});
    expectStridedConversion(&foreign, MemoryKind::cpu, {});
    expectStridedConversion(MemoryKind::cpu, &foreign, {});
    expectConversionInPlace(MemoryKind::cpu, {});
    EXPECT_EQ(foreign.live, 0U);
}

TEST(Conversion, ALargeStridedOneTakesBoundedTemporaries) {
    const CpuMemoryResource memory;
    TensorBuffer<Fp8E5M2, CpuMemoryResource, 3> from({1, 3, 12 * mebi + 1});
    TensorBuffer<Fp8E4M3, CpuMemoryResource, 3> to({1, 3, 12 * mebi});
    fill(from, 1.5F);
    memory.resetPeaks();
    const std::size_t before = memory.statistics().liveBytes;
    copy(from.slice(2, 1, 12 * mebi), to);
    EXPECT_LE(memory.statistics().peakLiveBytes - before, 16 * mebi);
    EXPECT_EQ(std::string_view(reinterpret_cast<char*>(to.data()), to.size()).find_first_not_of('\x3C'),
              std::string::npos);
}

TEST(Conversion, OneThatGoesPastTheCacheWritesItsTargetAndNoMore) {
    constexpr std::size_t count = 32 * mebi + 1003;
    std::vector<Fp8E5M2> from(count);
    std::ranges::generate(from, [at = 0U]() mutable { return Fp8E5M2{static_cast<std::uint8_t>(at++ % 113)}; });
    std::vector<Half> to(count + 2, Half{7});
    copy(from, std::span(to).subspan(1, count));
    EXPECT_TRUE(std::ranges::equal(from, std::span(to).subspan(1, count),
                                   [](Fp8E5M2 code, Half wide) { return wide.bits == code.bits << 8; }));
    EXPECT_EQ(to.front().bits, 7);
    EXPECT_EQ(to.back().bits, 7);
}

TEST(Conversion, OtherTypesAreRefusedBeforeAnythingIsWritten) {
    AnyTensor integers(ElementType::int32, 2, MemoryKind::cpu);
    fill(integers, 7);
    EXPECT_THAT([&] { copy(std::array{1.F, 2.F}, integers); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("cannot convert float32 to int32")));
    EXPECT_THAT(toVector<int>(integers), testing::ElementsAre(7, 7));
}

} // namespace InConversionTest
