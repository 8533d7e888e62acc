// Conversion, checkpoints, caches and graphs in CUDA's memory.
#include <Checkpoint/CheckpointSuite.hpp>
#include <Support/Graphs.hpp>
#include <Tensor/ConversionSuite.hpp>
#include <Tensor/GrowingSuite.hpp>

#include <cuda_bf16.h>

namespace InCudaEngineTest {

using Device = CudaDeviceMemoryResource;
using Cache = GrowingBuffer<char, Device>;
using CudaConversion = GpuTest;
using SimulatedConversion = SimulationTest;
using CudaCheckpoint = GpuTest;
using CacheFaults = GpuTest;
using OwnedGraph = GpuTest;
using GenericCode = GpuTest;

constexpr std::array allKinds{MemoryKind::cpu, MemoryKind::pinned, MemoryKind::managed, MemoryKind::device};

TEST_F(CudaConversion, EverySmallValueAndEveryTieOfFloatRoundsToTheNearest) {
    expectEveryConversion(MemoryKind::device, Stream());
}

TEST_F(CudaConversion, GoesBetweenAllKindsOfMemoryOnAnyStream) {
    const Stream own;
    const RawStream raw;
    for (const StreamRef& stream : {StreamRef(own), StreamRef(raw), StreamRef()}) {
        for (const MemoryKind from : allKinds) {
            std::ranges::for_each(allKinds, [&](MemoryKind to) { expectStridedConversion(from, to, stream); });
            expectConversionInPlace(from, stream);
        }
    }
}

TEST_F(CudaConversion, IsQueuedBehindItsStreamsWork) {
    const Stream stream;
    TensorBuffer<float, Device> from(100, stream);
    TensorBuffer<Half, Device> to(100, stream);
    copy(from, to); // It loads the kernel.
    Gpu::Gate gate(stream.get());
    fill(from, 3, stream);
    copy(from, to, stream);
    EXPECT_TRUE(gate.open());
    EXPECT_THAT(toVector<float>(to, stream), testing::Each(3));
    EXPECT_EQ(toString(to.slice(0, 0, 2)), "float16[2] in device memory\n[3, 3]");
}

TEST_F(SimulatedConversion, RunsOnTheDeviceThatHasItsDeviceMemory) {
    expectStridedConversion({MemoryKind::device, 1}, {MemoryKind::device, 0}, {});
    AnyTensor from(ElementType::float32, 2, {MemoryKind::device, 1});
    AnyTensor to(ElementType::float16, 2, {MemoryKind::managed, 0});
    fill(from, 5);
    copy(from, to);
    EXPECT_THAT(toVector<Half>(to), testing::Each(5.F));
}

TEST_F(CudaConversion, TakesCudasOwnTypes) {
    AnyTensor tensor(ElementType::bfloat16, 2, MemoryKind::device);
    copy(std::array{1.F, 2.F}, tensor.as<__nv_bfloat16, Device>());
    EXPECT_THAT(toVector<float>(tensor), testing::ElementsAre(1, 2));
}

TEST_F(CudaCheckpoint, GoesThroughDeviceMemory) { expectCheckpointsIn(MemoryKind::device, Stream()); }
TEST_F(CudaCheckpoint, GoesThroughPinnedMemory) { expectCheckpointsIn(MemoryKind::pinned, RawStream()); }
TEST_F(CudaCheckpoint, GoesThroughManagedMemory) { expectCheckpointsIn(MemoryKind::managed, {}); }

TEST_F(CudaCheckpoint, FollowsWorkOnMemoryThatALaterTensorReuses) {
    const Stream stream;
    expectLoadingInBatches(MemoryKind::device, stream, [&stream] {
        TensorBuffer<char, Device> earlier(6 * mebi, stream);
        Gpu::write(earlier.data(), earlier.bytes(), 1, stream.get());
    });
}

TEST_F(CudaCheckpoint, LeavesTheCallersDeviceCurrentForCallbacks) {
    int count = 0;
    ASSERT_EQ(cudaGetDeviceCount(&count), cudaSuccess);
    expectLoadingInBatches(Device(count - 1), {}, [] { EXPECT_EQ(currentDevice(), 0); });
}

TEST_F(CudaCheckpoint, IsSavedAfterTheWorkOnItsStream) {
    const Stream stream;
    const TemporaryFolder folder;
    TensorBuffer<int, Device> tensor(1000, stream);
    fill(tensor, 1, stream);
    Gpu::Gate gate(stream.get());
    fill(tensor, 2, stream);
    const std::jthread opener([&gate] { std::this_thread::sleep_for(std::chrono::milliseconds(50)), gate.open(); });
    saveCheckpoint(folder.path, {{"tensor", tensor}}, {.stream = stream});
    EXPECT_THAT(toVector<int>(Checkpoint(folder.path).load("tensor", MemoryKind::cpu)), testing::Each(2));
}

TEST_F(CacheFaults, ACacheHoldsOnlyThePagesOfItsRows) { expectEmptyCachesToHoldNothing<Device>(Stream()); }

TEST_F(CacheFaults, CachesOnSeveralStreamsKeepTheirBytes) {
    const std::array<Stream, 2> own;
    const RawStream raw;
    expectRandomCachesToKeepTheirBytes<Device>(std::array<StreamRef, 4>{own[0], own[1], raw, {}}, 300);
}

TEST_F(CacheFaults, AWarmCacheOnABusyStreamCallsNoDriver) {
    const Stream stream;
    Cache(64 * mebi, stream).resize(11 * mebi);
    Gpu::Gate gate(stream.get());
    const auto calls = Device().statistics().driverCalls;
    for (std::size_t sequence = 0; sequence < 50; ++sequence) {
        Cache cache(64 * mebi, stream);
        cache.resize((1 + sequence % 11) * mebi);
        Gpu::write(cache.data(), kibi, sequence, stream.get());
        Gpu::check(cache.data(), kibi, sequence, stream.get());
    }
    EXPECT_EQ(Device().statistics().driverCalls, calls);
    EXPECT_TRUE(gate.open());
}

TEST_F(CacheFaults, PagesThatQueuedWorkTouchesGoToNobodyElse) {
    const Stream stream;
    const Stream reader;
    const Stream other;
    for (const bool dropped : {false, true}) {
        Cache cache(256 * mebi, stream);
        cache.resize(80 * mebi);
        cache.recordUse(reader);
        Gpu::write(cache.data() + 79 * mebi, mebi, 1, reader.get());
        Gpu::Gate gate(reader.get());
        Gpu::check(cache.data() + 79 * mebi, mebi, 1, reader.get());
        dropped ? void(cache = Cache(1)) : cache.resize(0);
        Cache second(256 * mebi, other);
        second.resize(80 * mebi); // Which would trade the first one's pages.
        Gpu::write(second.data() + 79 * mebi, mebi, 2, other.get());
        other.synchronize();
        EXPECT_TRUE(gate.open());
        EXPECT_EQ(Gpu::wrongWords(), 0U);
    }
}

TEST_F(CacheFaults, AGraphKeepsThePagesOfACacheThatItUses) {
    const Stream stream;
    const Budget budget("caches", 4 * mebi, Device());
    GrowingBuffer<char, Budget<Device>> cache(8 * mebi, budget, stream);
    cache.resize(4 * mebi);
    CudaGraph step(stream, [&] { fill(cache, 1, stream); });
    cache.resize(0);
    cache.resize(mebi);
    Device().trim();
    EXPECT_EQ(Device().statistics().heldBytes, 4 * mebi);
    EXPECT_EQ(budget.statistics().liveBytes, 4 * mebi);
    step.launch(stream);
    stream.synchronize();
    step = {};
    for (int attempt = 0; attempt < 1000 && budget.statistics().liveBytes != 0;
         ++attempt) { // CUDA tells of its end late.
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
        cache.resize(0);
    }
    EXPECT_EQ(budget.statistics().liveBytes, 0U);
}

TEST_F(OwnedGraph, ReplaysItsStepInMemoryOfItsOwn) {
    const Stream stream;
    TensorBuffer<float, Device> input(4, stream);
    TensorBuffer<float, Device> output(4, stream);
    CudaGraph step(stream, [&] {
        TensorBuffer<BFloat16, Device> rounded(4, stream);
        copy(input, rounded, stream);
        copy(rounded, output, stream);
    });
    for (const auto& [value, rounded] : {std::pair{257.F, 256.F}, {259.F, 260.F}}) {
        fill(input, value, stream);
        step.launch(stream);
        EXPECT_THAT(toVector<float>(output, stream), testing::Each(rounded));
    }
    step.launch(stream);
    step = {};
    EXPECT_THROW(step.launch(stream), std::logic_error);
}

TEST_F(OwnedGraph, AStepThatThrowsLeavesTheStreamUsableAndNoMemory) {
    const Stream stream;
    const auto failing = [&] {
        const TensorBuffer<char, Device> temporary(mebi, stream);
        useBlock(Device(), stream, stream.get());
        EXPECT_THROW(CudaGraph(stream, [] {}), std::logic_error);
        throw std::range_error("in the step");
    };
    EXPECT_THROW(CudaGraph(stream, failing), std::range_error);
    EXPECT_THROW(CudaGraph(stream, [&] { cudaStreamSynchronize(stream.get()); }), CudaError);
    EXPECT_THROW(CudaGraph({}, [] {}), std::logic_error);
    useBlock(Device(), stream, stream.get());
    stream.synchronize();
}

template <class R> void expectOneSetOfCalls(const Stream& stream) {
    const R memory(stream.device());
    const auto invalidFrees = memory.statistics().invalidFrees;
    void* block = memory.allocateAsync(kibi, stream);
    memory.recordUse(block, stream);
    EXPECT_EQ(memory.device(), stream.device());
    memory.deallocateAsync(block, kibi, stream);
    EXPECT_EQ(UniqueBlock(kibi, memory, stream).bytes(), kibi);
    EXPECT_EQ(memory.statistics().invalidFrees, invalidFrees);
}

TEST_F(GenericCode, NeedsNoBranchForAnyResource) {
    const Stream stream;
    expectOneSetOfCalls<CpuMemoryResource>(stream);
    expectOneSetOfCalls<DryRunMemoryResource>(stream);
    expectOneSetOfCalls<Device>(stream);
    expectOneSetOfCalls<CudaPinnedMemoryResource>(stream);
    expectOneSetOfCalls<CudaManagedMemoryResource>(stream);
}

} // namespace InCudaEngineTest
