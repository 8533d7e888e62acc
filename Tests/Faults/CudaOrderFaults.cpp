// Memory that passes between busy streams, along the order that the program has or that the limit forces.
#include <Support/Cuda.hpp>

namespace InCudaOrderFaults {

using OrderFaults = GpuTest;
using Device = CudaDeviceMemoryResource;

constexpr std::size_t bytes = BusyBlock::bytes;

void* overwrite(const StreamRef& stream) {
    void* block = Device().allocateAsync(bytes, stream);
    Gpu::write(block, bytes, 2, stream.get());
    Device().deallocateAsync(block, bytes, stream);
    return block;
}

/// A block that is freed while the stream is still at work on it.
struct FreedWhileBusy : BusyBlock {
    explicit FreedWhileBusy(const StreamRef& stream) : BusyBlock(Device().allocateAsync(bytes, stream), stream.get()) {
        Device().deallocateAsync(pointer, bytes, stream);
    }
};

TEST_F(OrderFaults, AStreamThatWaitsGetsTheBusyMemoryFromBeforeTheEvent) {
    const auto expectHandedOn = [](const StreamRef& first) {
        const Stream between;
        const Stream last;
        Event event;
        FreedWhileBusy busy(first);
        event.record(first);
        between.wait(event);
        event.record(between);
        last.wait(event);
        EXPECT_EQ(overwrite(last), busy.pointer);
        EXPECT_TRUE(busy.gate.open());
        Device().trim();
    };
    expectHandedOn(Stream());
    expectHandedOn(RawStream());
    expectHandedOn(Stream::adopt(cudaStreamLegacy));
}

TEST_F(OrderFaults, ButNotThatFromAfterIt) {
    const Stream first;
    const Stream second;
    Event event;
    event.record(first);
    FreedWhileBusy busy(first);
    second.wait(event);
    scribble(Device(), second);
    EXPECT_TRUE(busy.gate.open());
}

TEST_F(OrderFaults, AnEventThatOtherCodeHasRecordedAgainTeachesNothing) {
    const Stream first;
    const Stream second;
    const RawStream idle;
    Event event;
    FreedWhileBusy busy(first);
    event.record(first);
    EXPECT_EQ(unlinked<decltype(cuEventRecord)>("cuEventRecord")(event.get(), idle.get()), CUDA_SUCCESS);
    second.wait(event);
    scribble(Device(), second);
    EXPECT_TRUE(busy.gate.open());
}

TEST_F(OrderFaults, NorDoesOneInACapture) {
    const Stream first;
    const Stream second;
    Event event;
    FreedWhileBusy busy(first);
    capture(first.get(), [&] {
        event.record(first);
        second.wait(event);
        event.record(second);
        first.wait(event);
    });
    scribble(Device(), second);
    EXPECT_TRUE(busy.gate.open());
}

TEST_F(OrderFaults, AThirdStreamDoesNotGetWhatTheSecondHasOnlyFollowed) {
    const Stream first;
    const Stream second;
    const Stream third;
    Event event;
    FreedWhileBusy busy(first);
    event.record(first);
    second.wait(event);
    Device().deallocateAsync(Device().allocateAsync(bytes, second), bytes, second);
    scribble(Device(), third);
    EXPECT_TRUE(busy.gate.open());
}

TEST_F(OrderFaults, AtTheLimitAStreamWaitsAndTheHostGoesOn) {
    const auto expectPrompt = [](const StreamRef& second, bool ownBlock) {
        const Stream first;
        Device().setLimit(bytes);
        void* block = Device().allocateAsync(bytes, ownBlock ? second : StreamRef(first));
        BusyBlock busy(block, first.get());
        Device().deallocateAsync(block, bytes, first);
        EXPECT_EQ(overwrite(second), block);
        EXPECT_TRUE(busy.gate.open());
        Device().trim();
    };
    for (const bool ownBlock : {false, true}) {
        expectPrompt(Stream(), ownBlock);
        expectPrompt(RawStream(), ownBlock);
    }
}

TEST_F(OrderFaults, ARequestThatCannotFitFailsBeforeAnythingIsMapped) {
    const Stream stream;
    const TensorBuffer<char, Device> kept(64 * mebi, {}, stream);
    std::size_t free = 0;
    std::size_t total = 0;
    EXPECT_CUDA(cudaMemGetInfo(&free, &total));
    const std::uint64_t calls = Device().statistics().driverCalls;
    EXPECT_THROW(static_cast<void>(Device().allocateAsync(free + 32 * mebi, stream)), OutOfMemory);
    EXPECT_EQ(Device().statistics().driverCalls, calls);
}

} // namespace InCudaOrderFaults
