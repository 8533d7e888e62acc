// Waits that nobody asked for, and memory that is never used again.
#include <Support/Cuda.hpp>

#include <thread>

namespace InCudaWaitFaults {

using WaitFaults = GpuTest;
using LeakFaults = GpuTest;
using Device = CudaDeviceMemoryResource;
using Bytes = StitchedBlock::Buffer;

TEST_F(WaitFaults, AnAllocationPutsNoBarrierBetweenBlockingStreams) {
    const RawStream first(cudaStreamDefault);
    const RawStream second(cudaStreamDefault);
    const Stream legacy = Stream::adopt(nullptr);
    Device().deallocateAsync(Device().allocateAsync(64 * mebi, legacy), 64 * mebi, legacy);
    Device().deallocateAsync(Device().allocateAsync(mebi, cudaStreamLegacy), mebi, cudaStreamLegacy);
    EXPECT_CUDA(cudaDeviceSynchronize());
    Gpu::Gate collective(first.get());
    scribble(Device(), second, 32 * mebi);
    EXPECT_TRUE(collective.open());
}

TEST_F(WaitFaults, GrowthOnAStreamWaitsForNoOtherStream) {
    const auto expectPrompt = [](const CudaResource& resource) {
        const Stream busy;
        const Stream own;
        Gpu::Gate gate(busy.get());
        for (std::size_t size = 40 * mebi; size < 140 * mebi; size += 10 * mebi) {
            resource.deallocateAsync(resource.allocateAsync(size, own), size, own);
            own.synchronize();
        }
        EXPECT_TRUE(gate.open());
    };
    expectPrompt(Device());
    expectPrompt(CudaPinnedMemoryResource());
    expectPrompt(CudaManagedMemoryResource());
}

TEST_F(WaitFaults, NorDoesItWaitForBlocksThatWereFreedWithoutAStream) {
    const Stream busy;
    const RawStream own;
    static_cast<void>(Bytes(200 * mebi));
    Gpu::Gate gate(busy.get());
    scribble(Device(), own, 100 * mebi);
    EXPECT_TRUE(gate.open());
}

TEST_F(WaitFaults, ASecondStreamFollowsAWarmRawOneWithoutTheHostWaiting) {
    const RawStream raw;
    const Stream other;
    for (int pair = 0; pair < 5000; ++pair) {
        Device().deallocateAsync(Device().allocateAsync(BusyBlock::bytes, raw), BusyBlock::bytes, raw);
    }
    BusyBlock busy(Device().allocateAsync(BusyBlock::bytes, raw), raw.get());
    Device().deallocateAsync(busy.pointer, BusyBlock::bytes, raw);
    void* reused = Device().allocateAsync(BusyBlock::bytes, raw);
    Device().recordUse(reused, other);
    Gpu::write(reused, BusyBlock::bytes, 2, other.get());
    Device().deallocateAsync(reused, BusyBlock::bytes, raw);
    EXPECT_TRUE(busy.gate.open());
}

TEST_F(LeakFaults, AFreeOnOneStreamAloneNeedsNothingOfAStreamThatIsGone) {
    const Stream consumer;
    for (int request = 0; request < 30; ++request) {
        void* block = Device().allocateAsync(8 * mebi, RawStream());
        Gpu::write(block, kibi, 1, consumer.get());
        Device().deallocateOnStreamAlone(block, 8 * mebi, consumer);
        consumer.synchronize();
    }
    EXPECT_LE(Device().statistics().peakHeldBytes, 32 * mebi);
}

TEST_F(LeakFaults, BuffersThatGrowOnABusyStreamStayLevel) {
    const Stream stream;
    for (int sequence = 0; sequence < 60; ++sequence) {
        Gpu::Gate gate(stream.get());
        GrowingBuffer<BFloat16, Device, 2>({8192, 11520}, {}, stream).resize(512);
        EXPECT_TRUE(gate.open());
        stream.synchronize();
    }
    EXPECT_LE(Device().statistics().peakHeldBytes, 128 * mebi);
}

TEST_F(LeakFaults, AGraphThatIsGoneKeepsNoPageForTheBlocksThatOutliveIt) {
    const Stream stream;
    std::vector<Bytes> outputs;
    for (int graph = 0; graph < 20; ++graph) {
        capture(stream.get(),
                [&] { Gpu::write(outputs.emplace_back(kibi, Device(), stream).data(), kibi, 1, stream.get()); });
    }
    Device().trim();
    const std::size_t held = Device().statistics().heldBytes;
    for (int block = 0; block < 20; ++block) {
        outputs.emplace_back(mebi, Device(), stream);
    }
    EXPECT_EQ(Device().statistics().heldBytes, held);
}

TEST_F(LeakFaults, BuffersOnARawStreamStayLevel) {
    const RawStream raw;
    for (int step = 0; step < 200; ++step) {
        Gpu::write(Bytes(8 * mebi, {}, raw).data(), kibi, 1, raw.get());
    }
    EXPECT_LE(Device().statistics().peakHeldBytes, 128 * mebi);
}

TEST_F(LeakFaults, SoDoThoseThatACallWithoutAStreamHasUsed) {
    const Stream stream;
    for (int step = 0; step < 50; ++step) {
        fill(Bytes(8 * mebi, {}, stream).view().slice(0, 0, 1), {});
    }
    EXPECT_EQ(Device().statistics().peakHeldBytes, 8 * mebi);
}

TEST_F(LeakFaults, WhatAThreadThatHasEndedFreedServesThisOne) {
    const RawStream theirs;
    std::thread([&] { scribble(Device(), theirs, 8 * mebi); }).join();
    EXPECT_CUDA(cudaStreamSynchronize(theirs.get()));
    scribble(Device(), Stream(), 8 * mebi);
    EXPECT_EQ(Device().statistics().peakHeldBytes, Device().statistics().peakLiveBytes);
}

TEST_F(LeakFaults, WhatOneRawStreamFreesServesTheNext) {
    std::vector<RawStream> streams(12);
    for (const RawStream& stream : streams) {
        scribble(Device(), stream, 32 * mebi);
        EXPECT_CUDA(cudaStreamSynchronize(stream.get()));
    }
    EXPECT_LE(Device().statistics().peakHeldBytes, 2 * Device().statistics().peakLiveBytes);
}

} // namespace InCudaWaitFaults
