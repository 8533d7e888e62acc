// Run-time tensors, and the daily calls on all tensors.
#include <Support/UserResources.hpp>

#include <numeric>
#include <sstream>

namespace InAnyTensorTest {

using Cpu = CpuMemoryResource;
using testing::ElementsAre;

auto refused(const char* why) { return ThrowsMessage<std::invalid_argument>(HasSubstr(why)); }

TensorBuffer<int, Cpu, 2> countingMatrix() {
    TensorBuffer<int, Cpu, 2> matrix({2, 3});
    std::iota(matrix.begin(), matrix.end(), 0);
    return matrix;
}

TEST(AnyTensor, GivesItsStaticViewOrSaysWhatDiffers) {
    AnyTensor tensor = countingMatrix();
    EXPECT_EQ((tensor.as<int, Cpu, 2>()(1, 2)), 5);
    EXPECT_THAT(([&] { return tensor.as<float, Cpu, 2>(); }), refused("int32[2, 3] in CPU memory is not of float32"));
    EXPECT_THAT(([&] { return tensor.as<int, Cpu>(); }), refused("not of rank 1"));
    EXPECT_THAT(([&] { return tensor.as<int, CudaDeviceMemoryResource, 2>(); }), refused("not in device memory"));
    EXPECT_THAT(([&] { return std::as_const(tensor).view().as<int, Cpu, 2>(); }), refused("must be const"));
    EXPECT_THAT([&] { fill(std::as_const(tensor), 1); }, refused("read-only"));
}

TEST(AnyTensor, IsVisitedByWhatTheVisitorTakes) {
    AnyTensor tensor = countingMatrix();
    const auto doubling = []<std::integral T, IsHostMemoryResource R>(TensorView<T, R, 2> view) {
        view(1, 1) += view(1, 1);
    };
    tensor.visitToWrite<2>(doubling);
    std::size_t seen = 0;
    tensor.visit<1, 2>(
        [&seen](auto view) { seen = std::same_as<decltype(view), TensorView<const int, Cpu, 2>> ? view.size() : 0; });
    EXPECT_EQ(seen, 6U);
    EXPECT_THAT(toVector<int>(tensor), ElementsAre(0, 1, 2, 3, 8, 5));
    EXPECT_THAT([&] { AnyTensor(ElementType::float16, {1, 1}, Cpu()).visitToWrite<2>(doubling); },
                refused("does not take float16[1, 1]"));
}

TEST(AnyTensor, FreesItsMemoryAndIsEmptyOnceMovedFrom) {
    CountingResource resource;
    AnyTensor first(ElementType::int4, {3, 3}, &resource);
    EXPECT_EQ(resource.live, 5U);
    AnyTensor second = std::move(first);
    EXPECT_EQ(first.size(), 0U); // NOLINT(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
    EXPECT_EQ(second.shape(), AnyShape(3, 3));
    second = AnyTensor(ElementType::float64, {}, &resource);
    EXPECT_EQ(resource.live, 8U);
    EXPECT_THROW(AnyTensor(ElementType::float32, {gibi, gibi, gibi}, &resource), std::length_error);
    EXPECT_THROW(AnyTensor(static_cast<ElementType>(99), 1, &resource),
                 std::invalid_argument); // NOLINT(clang-analyzer-optin.core.EnumCastOutOfRange)
}

TEST(AnyTensor, IsFilledOnlyWithAValueThatItsTypeHas) {
    AnyTensor wide(ElementType::int64, 1, Cpu());
    fill(wide, (std::int64_t{1} << 60) + 1);
    EXPECT_THAT(toVector<std::int64_t>(wide), ElementsAre((std::int64_t{1} << 60) + 1));
    for (const ElementType type : {ElementType::uint8, ElementType::boolean, ElementType::uint4}) {
        AnyTensor small(type, 2, Cpu());
        EXPECT_THROW(fill(small, 256), std::out_of_range);
        EXPECT_THROW(fill(small, -1), std::out_of_range);
        EXPECT_THROW(fill(small, 0.5), std::out_of_range);
        EXPECT_NO_THROW(fill(small, Half(1.0)));
    }
    AnyTensor mask(ElementType::boolean, 2, Cpu());
    fill(mask, true);
    EXPECT_THAT(toVector<bool>(mask), ElementsAre(true, true));
    const std::array mixed{false, true, false};
    AnyTensor three(mask.type(), mixed.size(), MemoryKind::cpu);
    copy(mixed, three);
    EXPECT_THAT(toVector<bool>(three), ElementsAre(false, true, false));
}

TEST(AnyView, SlicesSelectsAndReshapesAsAStaticViewDoes) {
    auto matrix = countingMatrix();
    const AnyView view = matrix;
    EXPECT_THAT(toVector<int>(view.select(1, 2)), ElementsAre(2, 5));
    EXPECT_THAT(toVector<int>(matrix.select(1, 2)), ElementsAre(2, 5));
    EXPECT_THAT(toVector<int>(view.slice(1, 1, 2).transposed()), ElementsAre(1, 4, 2, 5));
    EXPECT_EQ(view.reshaped(3, 1, 2).select(0, 2).strides(), AnyShape(2, 1));
    EXPECT_EQ(matrix.reshaped(3, 1, 2)(2, 0, 0), 4);
    static_assert(!std::convertible_to<AnyTensor, AnyView> && !std::convertible_to<TensorBuffer<int, Cpu>, AnyView>);
    EXPECT_EQ(matrix.reshaped({6}).select(0, 3)(), 3);
    EXPECT_THROW(std::ignore = view.select(2, 0), std::out_of_range);
    EXPECT_THROW(std::ignore = matrix.select(0, 2), std::out_of_range);
    EXPECT_THAT([&] { return view.transposed().reshaped(6); }, refused("contiguous"));
    EXPECT_THAT([&] { return AnyView(matrix.data(), ElementType::int32, MemoryKind::cpu, {2, 3}, 1); },
                refused("1 strides"));
}

TEST(Tensors, CopyFromAndToRangesOfAsManyElements) {
    auto matrix = countingMatrix();
    std::vector<int> values(6, 9);
    copy(std::span(values).first(3), matrix.select(0, 1));
    copy(matrix.view().transposed(), values);
    EXPECT_THAT(values, ElementsAre(0, 9, 1, 9, 2, 9));
    EXPECT_THAT([&] { copy(std::vector<int>(5), matrix); }, refused("[5] and [2, 3]"));
}

TEST(Tensors, OnlyContiguousHostElementsAreARange) {
    static_assert(std::ranges::contiguous_range<TensorBuffer<int, Cpu>> &&
                  std::ranges::range<const GrowingBuffer<int, Cpu>>);
    static_assert(!std::ranges::range<TensorBuffer<int, CudaDeviceMemoryResource>> && !std::ranges::range<AnyTensor>);
    auto matrix = countingMatrix();
    EXPECT_THAT([&] { return matrix.view().transposed().begin(); }, refused("contiguous"));
}

TEST(Tensors, ShapesComeFromArraysOfTheirRank) {
    EXPECT_EQ(Shape(std::array{2, 3}), Shape(2, 3));
    EXPECT_EQ((TensorBuffer<int, Cpu, 2>(std::vector<std::int64_t>{4, 5}).size()), 20U);
    EXPECT_THROW(Shape<2>(std::vector{1, 2, 3}), std::invalid_argument);
    EXPECT_THROW(AnyShape(std::array{1, -2}), std::length_error);
}

TEST(Tensors, ArePrintedWithTheEdgesOfLargeOnes) {
    std::ostringstream text;
    text << Shape(2, 3) << ' ' << countingMatrix();
    EXPECT_EQ(text.str(), "[2, 3] int32[2, 3] in CPU memory\n[[0, 1, 2],\n [3, 4, 5]]");
    ForeignResource foreign;
    AnyTensor large(ElementType::int4, 1001, &foreign);
    fill(large, -3);
    EXPECT_EQ(toString(large), "int4[1001] in foreign memory\n[-3, -3, -3, ..., -3, -3, -3]");
    EXPECT_EQ(toString(AnyTensor(ElementType::float16, 9, DryRunMemoryResource())), "float16[9] in foreign memory");
    EXPECT_THAT(toString(MemoryStatistics{.liveBytes = 1536, .liveBlocks = 2}),
                testing::StartsWith("1.50 KiB live in 2 blocks"));
}

TEST(UniqueBlock, FreesItsBlockOnce) {
    CountingResource resource;
    UniqueBlock<CountingResource> block(100, &resource);
    const void* start = block.get();
    auto other = std::move(block);
    EXPECT_EQ(other.get(), start);
    EXPECT_EQ(resource.live, 100U);
    other.reset();
    EXPECT_FALSE(other);
    EXPECT_EQ(resource.live, 0U);
}

TEST(Fp8E8M0, IsThePowerOfTwoThatItsBitsName) {
    for (unsigned code = 0; code < 255; ++code) {
        EXPECT_EQ(static_cast<float>(Fp8E8M0(code)), std::ldexp(1.F, static_cast<int>(code) - 127));
        EXPECT_EQ(Fp8E8M0(std::ldexp(1.2, static_cast<int>(code) - 127)).bits, code);
    }
    EXPECT_TRUE(std::isnan(static_cast<float>(Fp8E8M0{0xFF})));
}

} // namespace InAnyTensorTest
