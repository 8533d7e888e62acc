#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Resources/ResourceSuite.hpp>
#include <Support/Cuda.hpp>

using CudaBackends =
    testing::Types<Backend<CudaDeviceMemoryResource, GpuTest>, Backend<CudaPinnedMemoryResource, GpuTest>,
                   Backend<CudaManagedMemoryResource, GpuTest>>;
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda, EveryResource, CudaBackends, );

namespace InCudaResourceTest {

/// A user's plain `cudaMalloc` back end, which notes the device that was current.
struct MallocResource {
    void* allocate(std::size_t bytes, std::size_t /*alignment*/) {
        void* block = nullptr;
        EXPECT_CUDA(cudaGetDevice(&seen));
        EXPECT_CUDA(cudaMalloc(&block, bytes));
        return block;
    }

    static void deallocate(void* block, std::size_t /*bytes*/, std::size_t /*alignment*/) {
        EXPECT_CUDA(cudaFree(block));
    }
    [[nodiscard]] int device() const { return ordinal; }

    int ordinal = 0;
    int seen = -1;
};

} // namespace InCudaResourceTest

template <>
struct Mila::Dnn::Compute::MemoryResourceTraits<InCudaResourceTest::MallocResource>
    : MemoryResourceTraits<CudaDeviceMemoryResource> {};

namespace InCudaResourceTest {

using DeviceResource = GpuTest;
using SimulatedResource = SimulationTest;

TEST_F(DeviceResource, ReusesABlockOnItsStreamWithoutWaiting) {
    const CudaDeviceMemoryResource resource;
    const Stream stream;
    void* block = resource.allocateAsync(mebi, stream);
    Gpu::Gate gate(stream.get());
    resource.deallocateAsync(block, mebi, stream);
    EXPECT_EQ(resource.allocateAsync(mebi, stream), block);
    resource.deallocateAsync(block, mebi, stream);
    EXPECT_TRUE(gate.open());
}

TEST_F(DeviceResource, StitchedBlocksHoldTheirData) {
    const Stream stream;
    StitchedBlock stitched(stream);
    EXPECT_EQ(CudaDeviceMemoryResource().statistics().heldBytes, 2 * StitchedBlock::bytes);
    Gpu::write(stitched.block.data(), StitchedBlock::bytes, 1, stream.get());
    StitchedBlock::Buffer plain(StitchedBlock::bytes, {}, stream);
    copy(stitched.block, plain, stream);
    Gpu::check(stitched.block.data(), StitchedBlock::bytes, 1, stream.get());
    Gpu::check(plain.data(), StitchedBlock::bytes, 1, stream.get());
}

TEST_F(DeviceResource, KernelsFindTheirPatternsThroughRandomCalls) {
    const Stream stream;
    std::mt19937_64 random(3);
    std::vector<std::pair<StitchedBlock::Buffer, int>> live;
    for (int step = 0; step < 1500 || !live.empty(); ++step) {
        if (step >= 1500 || random() % 60 < live.size()) {
            std::swap(live[random() % live.size()], live.back());
            Gpu::check(live.back().first.data(), live.back().first.size(), live.back().second, stream.get());
            live.pop_back();
        } else {
            auto& buffer =
                live.emplace_back(StitchedBlock::Buffer(randomSize(random, 48 * mebi), {}, stream), step).first;
            Gpu::write(buffer.data(), buffer.size(), step, stream.get());
        }
    }
    EXPECT_EQ(Gpu::wrongWords(), 0U);
}

TEST_F(DeviceResource, ThePatternCheckSeesAnOverwrite) {
    StitchedBlock::Buffer buffer(mebi);
    Gpu::write(buffer.data(), mebi, 1, nullptr);
    Gpu::write(buffer.data() + 64, 8, 2, nullptr);
    Gpu::check(buffer.data(), mebi, 1, nullptr);
    EXPECT_EQ(Gpu::wrongWords(), 1U);
}

TEST_F(DeviceResource, EventsOrderOneStreamAfterAnother) {
    const Stream first;
    const Stream second;
    StitchedBlock::Buffer buffer(mebi);
    Gpu::Gate gate(first.get());
    Event start(0, true);
    Event written(0, true);
    start.record(first);
    Gpu::write(buffer.data(), mebi, 5, first.get());
    written.record(first);
    second.wait(written);
    Gpu::check(buffer.data(), mebi, 5, second.get());
    EXPECT_FALSE(written.ready());
    EXPECT_TRUE(gate.open());
    second.synchronize();
    EXPECT_TRUE(written.ready());
    EXPECT_GT(written.millisecondsSince(start), 0);
}

/// Enough pairs that a raw stream's frees record no more events.
void warmUp(const CudaResource& resource, const StreamRef& stream) {
    for (int pair = 0; pair < 1000; ++pair) {
        resource.deallocateAsync(resource.allocateAsync(BusyBlock::bytes, stream), BusyBlock::bytes, stream);
    }
}

TEST_F(DeviceResource, ATryServesWarmCallsAndRefusesTheRest) {
    const CudaDeviceMemoryResource resource;
    const Stream own;
    const RawStream raw;
    for (const StreamRef& stream : {StreamRef(own), StreamRef(raw), StreamRef(cudaStreamPerThread)}) {
        resource.trim();
        EXPECT_EQ(resource.tryAllocateAsync(mebi, stream), nullptr);
        warmUp(resource, stream);
        EXPECT_EQ(resource.tryAllocateAsync(gibi, stream), nullptr);
        void* block = resource.tryAllocateAsync(mebi, stream);
        ASSERT_NE(block, nullptr);
        EXPECT_FALSE(resource.tryDeallocateAsync(block, mebi, {}));
        EXPECT_EQ(resource.statistics().liveBytes, mebi);
        EXPECT_TRUE(resource.tryDeallocateAsync(block, mebi, stream));
        EXPECT_EQ(resource.statistics().liveBytes, 0U);
    }
}

TEST_F(DeviceResource, AWarmRawHandleNoticesACapture) {
    const CudaDeviceMemoryResource resource;
    const RawStream raw;
    warmUp(resource, raw);
    const auto body = [&] { EXPECT_EQ(resource.tryAllocateAsync(mebi, raw), nullptr); };
    EXPECT_NE(capture(raw.get(), body, cudaStreamCaptureModeGlobal, GraphCalls::foreign()), nullptr);
}

TEST_F(DeviceResource, AWarmRawHandleThatIsGivenOutAgainIsAnotherStream) {
    const CudaDeviceMemoryResource resource;
    std::optional<RawStream> raw(std::in_place);
    warmUp(resource, *raw);
    BusyBlock busy(resource.allocateAsync(BusyBlock::bytes, *raw), raw->get());
    resource.deallocateAsync(busy.pointer, BusyBlock::bytes, *raw);
    scribble(resource, raw.emplace());
    EXPECT_TRUE(busy.gate.open());
}

TEST_F(DeviceResource, ARawHandleWorksWhileItsThreadEnds) {
    const RawStream raw;
    std::thread([&] {
        EXPECT_CUDA(cudaSetDevice(0));
        thread_local const Detail::ScopeExit last([&raw] { warmUp(CudaDeviceMemoryResource(), raw); });
        warmUp(CudaDeviceMemoryResource(), raw);
    }).join();
    EXPECT_EQ(CudaDeviceMemoryResource().statistics().liveBytes, 0U);
}

TEST_F(SimulatedResource, AWarmCallOnlyAsksWhetherItsStreamIsCapturing) {
    const RawStream raw;
    for (const Stream& stream : {Stream(), Stream::adopt(raw), Stream::adopt(cudaStreamLegacy)}) {
        const TensorAllocator<float, CudaDeviceMemoryResource> allocator(CudaDeviceMemoryResource(), stream);
        std::uint64_t calls = 0;
        for (int round = 0; round < 3; ++round) {
            calls = machine().calls;
            for (std::size_t count = 1; count <= mebi; count *= 2) {
                allocator.deallocate(allocator.allocate(count), count);
            }
        }
        const bool asksAboutResets = !StreamRef(stream).link()->context().watched;
        EXPECT_EQ(machine().calls - calls, 2 * std::bit_width(mebi) * (asksAboutResets ? 2U : 1U));
    }
}

TEST_F(SimulatedResource, ManySmallPinnedBlocksShareOneQuestionAboutTheirStream) {
    const CudaPinnedMemoryResource resource;
    const Stream stream;
    constexpr std::size_t pairs = 2000;
    const std::size_t callsForPair = StreamRef(stream).link()->context().watched ? 2 : 4;
    const std::uint64_t before = machine().calls;
    for (std::size_t pair = 0; pair < pairs; ++pair) {
        resource.deallocateAsync(resource.allocateAsync(4096, stream), 4096, stream);
    }
    EXPECT_LT(machine().calls - before, pairs * callsForPair + pairs / 2);
    EXPECT_LE(resource.statistics().heldBytes, 2 * mebi);
}

TEST_F(SimulatedResource, ATimelineDiesWithoutACudaCallSinceALanesLockMayBeHeld) {
    std::shared_ptr<Timeline> timeline;
    {
        const Stream stream;
        timeline = StreamRef(stream).timeline()->shared_from_this();
    }
    ASSERT_EQ(timeline.use_count(), 1);
    const std::uint64_t calls = machine().calls;
    timeline.reset();
    EXPECT_EQ(machine().calls, calls);
}

TEST_F(SimulatedResource, TheTraitsBindAUsersBackEndToItsDevice) {
    MallocResource resource{1};
    const TensorBuffer<float, MallocResource> buffer(10, resource);
    int current = -1;
    EXPECT_CUDA(cudaGetDevice(&current));
    EXPECT_EQ(resource.seen, 1);
    EXPECT_EQ(current, 0);
}

} // namespace InCudaResourceTest
