#include <Support/Basics.hpp>

namespace InElementsTest {

static_assert(BFloat16(1.0F).bits == 0x3F80 && Half(0.5F).bits == 0x3800 && Half{0.5}.bits == 0x3800);
static_assert(Half{0x3C00} == 1.0F && Half(0x3C00) == Half(1.0F) && !std::is_convertible_v<int, Half>);
static_assert(Half(65519.0F) == 65504.0F && Half(65520.0F).bits == 0x7C00 && Half(-0.0F).bits == 0x8000);
static_assert(Fp8E4M3(1e9F) == 448.0F && Fp8E5M2(57344.0F).bits == 0x7B && Fp4E2M1(-100.0F) == -6.0F);
static_assert(Int4(-3.0F) == Int4(-3) && Int4(99.0F) == 7.0F && Int4(-99.0F) == -8.0F && UInt4(-1.0F) == 0.0F);
static_assert(std::is_trivial_v<Half> && sizeof(Half) == 2 && sizeof(Int4) == 1);

template <class T> class Numbers : public testing::Test {};
using NumberTypes = testing::Types<Half, BFloat16, Fp8E4M3, Fp8E5M2, Fp4E2M1, Int4, UInt4>;
TYPED_TEST_SUITE(Numbers, NumberTypes, );

TYPED_TEST(Numbers, EachValueComesBackAndAllBetweenTwoGoToTheNearerOrTheEven) {
    std::map<double, TypeParam> values;
    for (unsigned bits = 0; bits < 1U << TypeParam::bit_width; ++bits) {
        const TypeParam number(bits);
        if (const float value = number; std::isnan(value)) {
            EXPECT_TRUE(std::isnan(static_cast<float>(TypeParam(value))));
        } else {
            ASSERT_EQ(TypeParam(value).bits, bits);
            values.emplace(std::isfinite(value) ? value : 0.0F, std::isfinite(value) ? number : TypeParam(0));
        }
    }
    for (auto low = values.begin(), high = std::next(low); high != values.end(); ++low, ++high) {
        const double middle = (low->first + high->first) / 2;
        ASSERT_EQ(static_cast<float>(TypeParam(std::nextafter(middle, low->first))), low->first);
        ASSERT_EQ(static_cast<float>(TypeParam(std::nextafter(middle, high->first))), high->first);
        ASSERT_EQ(static_cast<float>(TypeParam(middle)), (low->second.bits % 2 == 0 ? low : high)->first);
    }
}

TEST(Elements, AFillTakesAFloatOrBits) {
    TensorBuffer<BFloat16, CpuMemoryResource> buffer(3);
    fill(buffer, 1.5F);
    EXPECT_EQ(buffer(2) * 2, 3.0F);
    fill(buffer, {0x3F80});
    EXPECT_EQ(buffer(2), 1.0F);
}

} // namespace InElementsTest
