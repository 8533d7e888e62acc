#include <Support/Cuda.hpp>
#include <Tensor/CopySuite.hpp>

#include <future>

namespace InCudaStreamFaults {

using StreamFaults = GpuTest;
using Device = CudaDeviceMemoryResource;
using Bytes = StitchedBlock::Buffer;
constexpr std::size_t bytes = BusyBlock::bytes;

/// Frees a busy block on `own`, and lets `other` overwrite whatever it can get.
void expectNoEarlyReuse(const CudaResource& resource, const StreamRef& own, const StreamRef& other) {
    BusyBlock busy(resource.allocateAsync(bytes, own), own.get());
    resource.deallocateAsync(busy.pointer, bytes, own);
    scribble(resource, other);
    EXPECT_TRUE(busy.gate.open());
    EXPECT_EQ(Gpu::wrongWords(), 0U);
    resource.trim();
}

TEST_F(StreamFaults, Scenario01_AnotherStreamNeverSeesABlockWhoseWorkRuns) {
    expectNoEarlyReuse(Device(), Stream(), Stream());
    expectNoEarlyReuse(Device(), RawStream(), Stream());
    expectNoEarlyReuse(Device(), Stream(), RawStream());
    expectNoEarlyReuse(CudaPinnedMemoryResource(), Stream(), Stream());
}

TEST_F(StreamFaults, Scenario01_TheHostNeverSeesABlockWhoseWorkRuns) {
    const auto expectUntouched = [](const CudaResource& resource) {
        const Stream stream;
        resource.deallocateAsync(resource.allocateAsync(2 * bytes, stream), 2 * bytes, stream);
        resource.deallocateAsync(resource.allocateAsync(2 * bytes, stream), 2 * bytes, stream);
        BusyBlock busy(resource.allocateAsync(bytes, stream), stream.get());
        resource.deallocateAsync(busy.pointer, bytes, stream);
        void* next = resource.allocateAsync(bytes, stream);
        std::memset(next, 0, bytes);
        resource.deallocateAsync(next, bytes, stream);
        EXPECT_TRUE(busy.gate.open());
        EXPECT_EQ(Gpu::wrongWords(), 0U);
    };
    expectUntouched(CudaPinnedMemoryResource());
    expectUntouched(CudaManagedMemoryResource());
}

TEST_F(StreamFaults, Scenario01_AFreeOnAnotherStreamWaitsForBoth) {
    const Stream own;
    const Stream other;
    for (const Stream* running : {&own, &other}) {
        BusyBlock busy(Device().allocateAsync(bytes, own), running->get());
        Device().deallocateAsync(busy.pointer, bytes, other);
        scribble(Device(), running == &own ? other : own);
        EXPECT_TRUE(busy.gate.open());
        EXPECT_EQ(Gpu::wrongWords(), 0U);
        Device().trim();
    }
}

TEST_F(StreamFaults, Scenario01_ATrimNeverUnmapsABlockWhoseWorkRuns) {
    const Stream stream;
    {
        StitchedBlock stitched(stream);
        Gpu::write(stitched.block.data(), StitchedBlock::bytes, 3, stream.get());
        Gpu::check(stitched.block.data(), StitchedBlock::bytes, 3, stream.get());
    }
    Device().trim();
    EXPECT_EQ(Gpu::wrongWords(), 0U);
}

TEST_F(StreamFaults, Scenario02_TheLibrarysCallsMarkABuffersOtherStreams) {
    const Stream own;
    const Stream other;
    Bytes target(bytes, {}, other);
    std::optional<Bytes> source(std::in_place, bytes, Device(), own);
    Gpu::write(source->data(), bytes, 1, own.get());
    own.synchronize();
    Gpu::Gate gate(other.get());
    copy(*source, target, other);
    source.reset();
    scribble(Device(), own);
    Gpu::check(target.data(), bytes, 1, other.get());
    EXPECT_TRUE(gate.open());
}

TEST_F(StreamFaults, Scenario02_AnotherStreamWaitsForABlocksEarlierLife) {
    for (const bool ownKernel : {false, true}) {
        Device().trim();
        const Stream own;
        const Stream other;
        BusyBlock busy(Device().allocateAsync(bytes, own), own.get());
        Device().deallocateAsync(busy.pointer, bytes, own);
        Bytes reused(bytes, {}, own);
        ASSERT_EQ(reused.data(), busy.pointer);
        ownKernel ? (reused.recordUse(other), Gpu::write(reused.data(), bytes, 2, other.get()))
                  : fill(reused, {}, other);
        Event written;
        written.record(other);
        EXPECT_FALSE(written.ready() || written.ready());
        EXPECT_TRUE(busy.gate.open());
    }
}

TEST_F(StreamFaults, Scenario02_ARawStreamCountsAfterManyOthersHaveComeAndGone) {
    const Stream own;
    const RawStream main;
    void* block = Device().allocateAsync(bytes, own);
    Device().recordUse(block, main);
    for (int round = 0; round < 140; ++round) {
        const RawStream passing;
        Device().deallocateAsync(Device().allocateAsync(1, passing), 1, passing);
    }
    Device().trim();
    BusyBlock busy(block, main.get());
    Device().deallocateAsync(block, bytes, own);
    scribble(Device(), own);
    EXPECT_TRUE(busy.gate.open());
}

TEST_F(StreamFaults, Scenario04_ABlocksStreamCountsAfterItsAdoptionHasEnded) {
    const RawStream raw;
    void* block = Device().allocateAsync(bytes, Stream::adopt(raw));
    const Stream heir;
    Device().deallocateAsync(Device().allocateAsync(1, heir), 1, heir);
    BusyBlock busy(block, raw.get());
    Device().deallocateAsync(block, bytes, heir);
    scribble(Device(), heir);
    EXPECT_TRUE(busy.gate.open());
}

TEST_F(StreamFaults, Scenario04_AFreeThatOutlastsItsStreamIsStillReclaimed) {
    const Stream other;
    {
        const Stream own;
        for (int round = 0; round < 20; ++round, Device().trim()) {
            static_cast<void>(Bytes(1, {}, own));
        }
        Device().deallocateAsync(Device().allocateAsync(bytes, own), bytes, other);
    }
    const Stream heir;
    static_cast<void>(Bytes(1, {}, heir));
    Device().trim();
    EXPECT_EQ(Device().statistics().heldBytes, 0U);
}

TEST_F(StreamFaults, Scenario02_OneCallMarksAUsersOwnKernels) {
    const auto expectMarked = [](const StreamRef& other) {
        const Stream own;
        BusyBlock busy(Device().allocateAsync(bytes, own), other.get());
        Device().recordUse(busy.pointer, other);
        Device().deallocateAsync(busy.pointer, bytes, own);
        scribble(Device(), own);
        EXPECT_TRUE(busy.gate.open());
        EXPECT_EQ(Gpu::wrongWords(), 0U);
        EXPECT_THROW(Device().recordUse(busy.pointer, other), std::invalid_argument);
        Device().trim();
    };
    expectMarked(Stream());
    expectMarked(RawStream());
}

TEST_F(StreamFaults, Scenario03_ANewStreamWithTheSameHandleInheritsNothing) {
    const auto expectNothingInherited = []<class S>(std::optional<S> stream) {
        stream.emplace();
        BusyBlock busy(Device().allocateAsync(bytes, *stream), stream->get());
        Device().deallocateAsync(busy.pointer, bytes, *stream);
        scribble(Device(), stream.emplace());
        EXPECT_TRUE(busy.gate.open());
        EXPECT_EQ(Gpu::wrongWords(), 0U);
        Device().trim();
    };
    expectNothingInherited(std::optional<RawStream>());
    expectNothingInherited(std::optional<Stream>());
}

TEST_F(StreamFaults, Scenario04_BuffersOutliveTheirStream) {
    const auto expectUsable = []<class S>(std::optional<S> stream) {
        auto buffer = std::make_unique<Bytes>(bytes, Device(), stream.emplace());
        const TensorAllocator<int, Device> allocator(Device(), *stream);
        int* block = allocator.allocate(1);
        stream.reset();
        allocator.deallocate(block, 1);
        const Stream later;
        BusyBlock busy(buffer->data(), later.get());
        buffer.reset();
        scribble(Device(), Stream());
        EXPECT_TRUE(busy.gate.open());
        EXPECT_EQ(Gpu::wrongWords(), 0U);
        Device().trim();
    };
    expectUsable(std::optional<Stream>());
    expectUsable(std::optional<RawStream>());
}

TEST_F(StreamFaults, Scenario05_EachThreadsDefaultStreamIsItsOwn) {
    const Stream stream = Stream::adopt(cudaStreamPerThread);
    BusyBlock busy(Device().allocateAsync(bytes, stream), cudaStreamPerThread);
    Device().deallocateAsync(busy.pointer, bytes, stream);
    std::async(std::launch::async, [&] { scribble(Device(), stream), scribble(Device(), cudaStreamPerThread); }).get();
    EXPECT_TRUE(busy.gate.open());
}

TEST_F(StreamFaults, Scenario05_TheLegacyStreamIsOneStreamUnderBothNames) {
    expectNoEarlyReuse(Device(), cudaStream_t{}, Stream());
    void* block = Device().allocateAsync(bytes, cudaStream_t{});
    Gpu::Gate gate(nullptr);
    Device().deallocateAsync(block, bytes, cudaStream_t{});
    EXPECT_EQ(Device().allocateAsync(bytes, cudaStreamLegacy), block);
    Device().deallocateAsync(block, bytes, cudaStreamLegacy);
}

TEST_F(StreamFaults, Scenario06_ACopysSourceMayBeDroppedAtOnce) {
    const auto expectArrival = []<class R>(const R& /*resource*/, std::size_t count) {
        const Stream stream;
        TensorBuffer<int, Device> target(count, {}, stream);
        {
            auto source = bufferOf<R>(counting(count), Shape(count), Stream());
            copy(source, target, stream);
        }
        const Stream next;
        TensorBuffer<int, R> successor(count, {}, next);
        std::fill_n(successor.data(), count, -1);
        EXPECT_TRUE(contents<int>(target, stream) == counting(count));
    };
    for (const std::size_t count : {kibi, 4 * mebi}) {
        expectArrival(CpuMemoryResource(), count);
        expectArrival(CudaPinnedMemoryResource(), count);
    }
}

TEST_F(StreamFaults, Scenario06_APinnedSourceWaitsForItsCopy) {
    const Stream own;
    const Stream link;
    Bytes target(bytes, {}, link);
    TensorBuffer<std::byte, CudaPinnedMemoryResource> source(bytes, {}, own);
    Gpu::write(source.data(), bytes, 1, own.get());
    own.synchronize();
    Gpu::Gate gate(link.get());
    copy(source, target, link);
    source = {};
    scribble(CudaPinnedMemoryResource(), own);
    Gpu::check(target.data(), bytes, 1, link.get());
    EXPECT_TRUE(gate.open());
}

TEST_F(StreamFaults, Scenario09_AFreeNeverWaitsForTheDevice) {
    const auto expectNoWait = [](const CudaResource& resource) {
        const Stream stream;
        const RawStream raw;
        const std::array<StreamRef, 3> ways{stream, raw, {}};
        std::vector<void*> blocks;
        std::ranges::transform(ways, std::back_inserter(blocks),
                               [&](const StreamRef& way) { return resource.allocateAsync(bytes, way); });
        Gpu::Gate gate(stream.get());
        auto trimming = std::async(std::launch::async, [&] { resource.deallocate(blocks[2], bytes), resource.trim(); });
        trimming.wait_for(std::chrono::milliseconds(20));
        resource.deallocateAsync(blocks[0], bytes, ways[0]);
        resource.deallocateAsync(blocks[1], bytes, ways[1]);
        EXPECT_TRUE(gate.open());
    };
    expectNoWait(Device());
    expectNoWait(CudaPinnedMemoryResource());
    expectNoWait(CudaManagedMemoryResource());
}

TEST_F(StreamFaults, Scenario10_AStandardFreeWaitsForNonBlockingStreams) {
    Device resource;
    std::pmr::memory_resource& standard = resource;
    const RawStream unknown;
    BusyBlock busy(standard.allocate(bytes), unknown.get());
    standard.deallocate(busy.pointer, bytes);
    void* next = standard.allocate(bytes);
    EXPECT_NE(next, busy.pointer);
    standard.deallocate(next, bytes);
    scribble(resource, Stream());
    EXPECT_TRUE(busy.gate.open());
}

} // namespace InCudaStreamFaults
