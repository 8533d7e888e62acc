#include <Tensor/CopySuite.hpp>

namespace InTensorTest {

using Cpu = CpuMemoryResource;

static_assert(std::is_trivially_copyable_v<TensorView<float, CudaDeviceMemoryResource, 3>>);

TEST(Tensor, CopiesFillsAndLoadsIntoCpuMemory) { expectTransfers<Cpu, Cpu, CountingResource, ForeignResource>(); }
TEST(Tensor, CopiesFillsAndLoadsIntoAUsersDevice) { expectTransfers<ForeignResource, Cpu, ForeignResource>(); }

TEST(Tensor, IsRowMajorAndItsViewsShareElements) {
    TensorBuffer<int, Cpu, 2> matrix = bufferOf<Cpu>(counting(6), Shape(2, 3));
    EXPECT_EQ(matrix(1, 0), 3);
    EXPECT_EQ(matrix.view().strides(), Shape(3, 1));
    matrix.view().transposed().slice(0, 1, 2)(1, 0) = 42;
    EXPECT_EQ(matrix.view().reshaped(Shape(6))(2), 42);
    EXPECT_THROW(static_cast<void>(matrix.view().slice(1, 2, 2)), std::out_of_range);
    EXPECT_THROW(static_cast<void>(matrix.view().transposed().reshaped(Shape(6))), std::invalid_argument);
    EXPECT_THROW(copy(matrix, matrix.view().transposed()), std::invalid_argument);
    const auto moved = std::move(matrix);
    EXPECT_EQ(moved(0, 2), 42);
}

TEST(Tensor, AStrideOfZeroRepeatsASource) {
    int value = 5;
    TensorBuffer<int, Cpu> target(3);
    const TensorView<int, Cpu> repeated(&value, 3, 0);
    copy(repeated, target);
    EXPECT_THAT(contents<int>(target), testing::ElementsAre(5, 5, 5));
    EXPECT_THROW(copy(target, repeated), std::invalid_argument);
}

TEST(Tensor, PacksFourBitElementsTwoToAByte) {
    TensorBuffer<Int4, Cpu> weights(7);
    EXPECT_EQ(weights.bytes(), 4U);
    EXPECT_EQ(Cpu().statistics().liveBytes, 4U);
    fill(weights, {3});
    weights.view().set({0xA}, 3);
    fill(weights.view().slice(0, 4, 3), {1});
    EXPECT_EQ(weights.data()[1].bits, 0xA3);
    TensorBuffer<Int4, Cpu> other(7);
    copy(weights, other);
    EXPECT_EQ(other(3), Int4{0xA});
    EXPECT_EQ(other(6), Int4{1});
    EXPECT_THROW(static_cast<void>(weights.view().slice(0, 1, 2)), std::out_of_range);
    EXPECT_THROW(static_cast<void>(weights.view().slice(0, 0, 3)), std::out_of_range);
    TensorBuffer<Int4, Cpu, 2> square({4, 4});
    EXPECT_THROW(copy(square.view().transposed(), square), std::invalid_argument);
}

TEST(Tensor, ASizeThatCannotBeRepresentedIsRefusedBeforeAnyAllocation) {
    CountingResource resource;
    using Matrix = TensorBuffer<double, CountingResource, 2>;
    constexpr std::size_t large = std::size_t{1} << 31;
    EXPECT_THROW(Matrix({large, large}, resource), std::length_error);
    EXPECT_THROW(Matrix({2 * large, 2 * large}, resource), std::length_error);
    EXPECT_THROW(Matrix({-1, 0}, resource), std::length_error);
    EXPECT_EQ(Matrix({0, large}, resource).data(), nullptr);
    EXPECT_EQ(resource.live, 0U);
}

TEST(Tensor, ScratchIsFreedWithItsScope) {
    CountingResource resource;
    {
        Scratch<CountingResource> scratch(resource);
        scratch.take<float>(2, 3)(1, 2) = 1;
        EXPECT_EQ(scratch.take<Int4>(5).bytes(), 3U);
        EXPECT_EQ(resource.live, 27U);
    }
    EXPECT_EQ(resource.live, 0U);
}

} // namespace InTensorTest
