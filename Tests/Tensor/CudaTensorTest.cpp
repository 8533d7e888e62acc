#include <Support/Cuda.hpp>
#include <Tensor/CopySuite.hpp>

namespace InCudaTensorTest {

using Cpu = CpuMemoryResource;
using Device = CudaDeviceMemoryResource;
using Pinned = CudaPinnedMemoryResource;
using Managed = CudaManagedMemoryResource;
using CudaTensor = GpuTest;
using SimulatedTensor = SimulationTest;

template <class To> void expectTransfersFromAll(const StreamRef& stream) {
    expectTransfers<To, Cpu, Device, Pinned, Managed, ForeignResource>(stream);
}

TEST_F(CudaTensor, GoesToTheDeviceOnAStream) { expectTransfersFromAll<Device>(Stream()); }
TEST_F(CudaTensor, GoesToTheDeviceOnARawStream) { expectTransfersFromAll<Device>(RawStream()); }
TEST_F(CudaTensor, GoesToTheDeviceWithoutAStream) { expectTransfersFromAll<Device>({}); }
TEST_F(CudaTensor, GoesToPinnedMemory) { expectTransfersFromAll<Pinned>(Stream()); }
TEST_F(CudaTensor, GoesToManagedMemory) { expectTransfersFromAll<Managed>(Stream()); }
TEST_F(CudaTensor, GoesToCpuMemory) { expectTransfers<Cpu, Device, Pinned, Managed>(Stream()); }
TEST_F(CudaTensor, GoesToAUsersDevice) { expectTransfers<ForeignResource, Device, Pinned, Managed>(Stream()); }

TEST_F(CudaTensor, APageableCopyGoesRoundItsStagingMemory) {
    const Stream stream;
    const auto values = counting(35 * mebi + 77);
    for (int round = 0; round < 2; ++round) {
        EXPECT_TRUE(contents<int>(bufferOf<Device>(values, Shape(values.size()), stream), stream) == values);
    }
    EXPECT_LE(Pinned().statistics().peakHeldBytes, 64 * mebi);
}

TEST_F(CudaTensor, ALargeOneNeedsNoPinnedMemory) {
    Pinned().setLimit(0);
    const auto values = counting(5 * mebi + 77);
    EXPECT_TRUE(contents<int>(bufferOf<Device>(values, Shape(values.size()))) == values);
}

TEST_F(CudaTensor, ReachesPastFourGibibytesAndTwoToTheThirtySecondElements) {
    constexpr std::size_t count = 4 * gibi + 100;
    const Stream stream;
    TensorBuffer<std::uint8_t, Device> large(count, {}, stream);
    fill(large.view().slice(0, 0, 100), 1, stream);
    fill(Gpu::simulation() != nullptr ? large.view().slice(0, count - 100, 100)
                                      : large.view().slice(0, 100, count - 100),
         2, stream);
    EXPECT_THAT(contents<std::uint8_t>(large.view().slice(0, 0, 100), stream), testing::Each(1));
    EXPECT_THAT(contents<std::uint8_t>(large.view().slice(0, count - 100, 100), stream), testing::Each(2));
}

TEST_F(CudaTensor, ManagedMemoryTakesPrefetchAndAdvice) {
    const Stream stream;
    const auto hints = [] { return Gpu::simulation() != nullptr ? Gpu::simulation()->hints.load() : 0; };
    const auto before = hints();
    const auto buffer = bufferOf<Managed>(counting(mebi), Shape(mebi), stream);
    advise(buffer, Advice::readMostly, 0);
    prefetch(buffer, 0, stream);
    prefetch(buffer, onHost, stream);
    prefetch(TensorBuffer<int, Pinned>(4), 0, stream);
    stream.synchronize();
    EXPECT_EQ(buffer(77), 77);
    EXPECT_EQ(hints() - before, Gpu::simulation() != nullptr ? 3U : 0U);
}

TEST_F(SimulatedTensor, GoesBetweenDevices) {
    const Stream stream;
    TensorBuffer<int, Device, 2> far({2, 3}, Device(1), stream);
    copy(bufferOf<Device>(counting(6), Shape(2, 3), stream), far, stream);
    TensorBuffer<int, Device, 2> back({3, 2}, {}, stream);
    copy(far.view().transposed(), back, stream);
    EXPECT_THAT(contents<int>(back, stream), testing::ElementsAre(0, 3, 1, 4, 2, 5));
}

} // namespace InCudaTensorTest
