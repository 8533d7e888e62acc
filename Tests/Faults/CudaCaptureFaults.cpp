// Captures that the library is told nothing about, and the order of a graph's branches.
#include <Support/Graphs.hpp>

#include <future>

namespace InCudaCaptureFaults {

using CaptureFaults = GpuTest;
using Device = CudaDeviceMemoryResource;
using Bytes = StitchedBlock::Buffer;
constexpr std::size_t bytes = BusyBlock::bytes;
constexpr std::array modes{cudaStreamCaptureModeGlobal, cudaStreamCaptureModeThreadLocal, cudaStreamCaptureModeRelaxed};

TEST_F(CaptureFaults, ACallersCaptureGetsMemoryOfItsOwnByAnyNameOfTheStream) {
    const RawStream raw;
    const auto expectKept = [&](const StreamRef& name, cudaStreamCaptureMode mode) {
        for (int pair = 0; pair < 600; ++pair) { // Warm enough for every shortcut.
            Device().deallocateAsync(Device().allocateAsync(bytes, name), bytes, name);
        }
        const Graph graph(raw.get(), [&] { useBlock(Device(), name, raw.get()); }, mode, GraphCalls::foreign());
        expectOwnMemory(graph, Device(), name);
    };
    for (const auto mode : modes) {
        expectKept(raw, mode);
        expectKept(Stream::adopt(raw), mode);
    }
}

TEST_F(CaptureFaults, AStreamMayBeAdoptedInTheMiddleOfItsCapture) {
    const RawStream raw;
    Stream adopted;
    const Graph graph(raw.get(), [&] { useBlock(Device(), adopted = Stream::adopt(raw), raw.get()); });
    expectOwnMemory(graph, Device(), adopted);
}

TEST_F(CaptureFaults, ACallWithoutAStreamFindsTheCaptureThatItsThreadHasNamed) {
    const RawStream raw;
    const Graph graph(raw.get(), [&] {
        const Bytes named(1, {}, raw);
        useBlock(Device(), {}, raw.get());
    });
    expectOwnMemory(graph, Device(), raw);
}

TEST_F(CaptureFaults, ACallWithoutAStreamFailsACaptureThatItCannotFindAsCudaMallocDoes) {
    const RawStream raw;
    EXPECT_THAT([&] { capture(raw.get(), [] { static_cast<void>(Bytes(1)); }); },
                ThrowsMessage<std::logic_error>(HasSubstr("pass the stream")));
    Bytes earlier(bytes);
    testing::internal::CaptureStderr();
    EXPECT_THAT([&] { capture(raw.get(), [&] { Gpu::write(earlier.data(), bytes, 1, raw.get()), earlier = {}; }); },
                ThrowsMessage<std::runtime_error>(HasSubstr("spoiled")));
    EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("pass the stream"));
}

TEST_F(CaptureFaults, NoCallEndsAnotherThreadsCapture) {
    const Stream own;
    const Stream legacy = Stream::adopt(cudaStreamLegacy);
    const auto useEverything = [&] {
        TensorBuffer<std::byte, CpuMemoryResource> host(16 * mebi);
        for (int round = 0; round < 3; ++round) {
            Bytes device(host.size());
            fill(device, {});
            copy(host, device);
            copy(device.view().slice(0, 0, 8), host.view().slice(0, 0, 8));
            static_cast<void>(TensorBuffer<int, CudaPinnedMemoryResource>(mebi));
            static_cast<void>(TensorBuffer<int, CudaManagedMemoryResource>(mebi));
            useBlock(Device(), own, own.get());
            static_cast<void>(Bytes(bytes, {}, legacy));
            Device().deallocateAsync(Device().allocateAsync(bytes, cudaStreamLegacy), bytes, cudaStreamLegacy);
        }
        trimAll();
    };
    for (const unsigned flags : {cudaStreamNonBlocking, cudaStreamDefault}) {
        for (const auto mode : modes) {
            const RawStream theirs(flags);
            EXPECT_NO_THROW(capture(
                theirs.get(), [&] { std::async(std::launch::async, useEverything).get(); }, mode,
                GraphCalls::foreign()))
                << "flags " << flags << ", mode " << mode;
        }
    }
}

TEST_F(CaptureFaults, TheMemoryOfAFailedCaptureGoesBack) {
    const auto expectReturned = [](const StreamRef& stream) {
        const auto body = [&] {
            useBlock(Device(), stream, stream.get());
            const Bytes earlier(bytes, {}, stream);
            void* block = Device().allocateAsync(bytes, stream);
            EXPECT_NE(cudaStreamSynchronize(stream.get()), cudaSuccess);
            Device().deallocateAsync(block, bytes, stream);
            Device().deallocateAsync(Device().allocateAsync(bytes, stream), bytes, stream);
        };
        EXPECT_THAT([&] { capture(stream.get(), body); }, ThrowsMessage<std::runtime_error>(HasSubstr("spoiled")));
        Device().trim();
        EXPECT_EQ(Device().statistics().heldBytes, 0U);
    };
    expectReturned(Stream());
    expectReturned(RawStream());
}

TEST_F(CaptureFaults, TheMemoryOfDeadGraphsIsUsedAgainWithoutATrim) {
    std::async(std::launch::async, [] { static_cast<void>(Bytes(1)); }).get();
    const RawStream raw;
    for (const GraphCalls& calls : {GraphCalls(), GraphCalls::foreign()}) {
        for (int round = 0; round < 40; ++round, std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
            Graph(
                raw.get(), [&] { useBlock(Device(), raw, raw.get()); }, cudaStreamCaptureModeGlobal, calls)
                .launch(raw.get());
            EXPECT_CUDA(cudaStreamSynchronize(raw.get()));
        }
    }
    EXPECT_LE(Device().statistics().peakHeldBytes, 10 * bytes);
}

TEST_F(CaptureFaults, SoIsABlockFromBeforeThatWasFreedInTheirCapture) {
    const RawStream raw;
    for (int round = 0; round < 30; ++round, std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
        void* block = Device().allocateAsync(bytes, raw);
        capture(raw.get(), [&] { Device().deallocateAsync(block, bytes, raw); });
    }
    EXPECT_LE(Device().statistics().peakHeldBytes, 10 * bytes);
}

TEST_F(CaptureFaults, AGraphKeepsNothingOfAStreamThatIsGone) {
    static_cast<void>(Bytes(50 * bytes, {}, Stream()));
    const RawStream raw;
    const Graph graph(raw.get(), [&] { useBlock(Device(), raw, raw.get()); });
    Device().trim();
    EXPECT_LE(Device().statistics().heldBytes, 8 * bytes);
}

TEST_F(CaptureFaults, ALibraryThatAdoptsItsCallersStreamInEachCallReusesItsTemporaries) {
    const RawStream raw;
    const Graph graph(raw.get(), [&] {
        for (int call = 0; call < 10; ++call) {
            useBlock(Device(), Stream::adopt(raw), raw.get());
        }
    });
    EXPECT_EQ(Device().statistics().heldBytes, bytes);
    expectOwnMemory(graph, Device(), raw);
}

TEST_F(CaptureFaults, AFreeOnAnotherStreamLeavesABlockWithTheGraphOfItsOwnOrItsRecordedOne) {
    const Stream captured;
    const Stream other;
    for (const Stream* home : {&captured, &other}) {
        void* block = Device().allocateAsync(bytes, *home);
        Device().recordUse(block, captured);
        const Graph graph(captured.get(), [&] {
            Gpu::write(block, bytes, 7, captured.get());
            Device().deallocateAsync(block, bytes, other);
        });
        expectOwnMemory(graph, Device(), *home);
    }
}

TEST_F(CaptureFaults, ABlockThatOutlivesItsGraphStillWaitsForItsStream) {
    const Stream own;
    void* block = nullptr;
    capture(own.get(), [&] { block = Device().allocateAsync(bytes, own); });
    std::this_thread::sleep_for(std::chrono::milliseconds(5)); // For CUDA to destroy the user object.
    BusyBlock busy(block, own.get());
    Device().deallocateOnOwnStream(block, bytes);
    scribble(Device(), Stream());
    EXPECT_TRUE(busy.gate.open());
}

TEST_F(CaptureFaults, AnotherThreadMayCaptureAStreamThatThisOneMade) {
    const Stream stream;
    std::promise<void> begun;
    std::promise<void> used;
    auto worker = std::async(std::launch::async,
                             [&] { capture(stream.get(), [&] { begun.set_value(), used.get_future().wait(); }); });
    begun.get_future().wait();
    EXPECT_NO_THROW(fill(Bytes(8), {}));
    used.set_value();
    EXPECT_NO_THROW(worker.get());
}

/// Runs `body` between a fork of `first` to `second` and their join, and launches the graph often.
template <class Body> void replayForked(const StreamRef& first, const StreamRef& second, Body body) {
    const auto order = [](const StreamRef& earlier, const StreamRef& later) {
        Event event;
        event.record(earlier);
        EXPECT_CUDA(cudaStreamWaitEvent(later.get(), event.get(), 0));
    };
    const Graph graph(first.get(), [&] { order(first, second), body(), order(second, first); });
    for (int launch = 0; launch < 20; ++launch) {
        graph.launch(first.get());
    }
    EXPECT_CUDA(cudaStreamSynchronize(first.get()));
    EXPECT_EQ(Gpu::wrongWords(), 0U);
}

TEST_F(CaptureFaults, ABranchWaitsForTheEarlierLifeOfABlockThatItUses) {
    const auto expectOrdered = [](const StreamRef& first, const StreamRef& second) {
        replayForked(first, second, [&] {
            void* earlier = Device().allocateAsync(bytes, first);
            Gpu::write(earlier, bytes, 1, first.get());
            for (int read = 0; read < 20; ++read) {
                Gpu::check(earlier, bytes, 1, first.get());
            }
            Device().deallocateAsync(earlier, bytes, first);
            void* later = Device().allocateAsync(bytes, first);
            EXPECT_EQ(later, earlier);
            Device().recordUse(later, second);
            Gpu::write(later, bytes, 2, second.get());
            Gpu::check(later, bytes, 2, second.get());
            Device().deallocateAsync(later, bytes, first);
            useBlock(Device(), first, first.get()); // Which must not get what the branch still reads.
        });
    };
    expectOrdered(Stream(), Stream());
    expectOrdered(RawStream(), RawStream());
}

TEST_F(CaptureFaults, ABlockThatOneBranchFreesDoesNotGoToAnother) {
    const Stream first;
    const RawStream second;
    replayForked(first, second, [&] {
        for (int step = 0; step < 5; ++step) {
            useBlock(Device(), first, first.get());
            void* block = Device().allocateAsync(bytes, second);
            Gpu::write(block, bytes, 3, second.get());
            Gpu::check(block, bytes, 3, second.get());
            Device().deallocateAsync(block, bytes, first);
        }
    });
}

TEST_F(CaptureFaults, AGraphFollowsTheEarlierLifeOfABlockWhoseStreamHasJoinedIt) {
    const Stream own;
    const Stream origin;
    BusyBlock busy(Device().allocateAsync(bytes, own), own.get());
    Device().deallocateAsync(busy.pointer, bytes, own);
    Bytes reused(bytes, {}, own);
    const std::jthread opener([&] { std::this_thread::sleep_for(std::chrono::milliseconds(50)), busy.gate.open(); });
    replayForked(origin, own, [&] { fill(reused, {}, origin); });
}

TEST_F(CaptureFaults, AGraphWaitsForWhatABlocksEarlierLifeLeftQueuedOutsideIt) {
    const Stream own;
    const Stream captured;
    BusyBlock busy(Device().allocateAsync(bytes, own), own.get());
    Device().deallocateAsync(busy.pointer, bytes, own);
    Bytes reused(bytes, {}, own);
    ASSERT_EQ(reused.data(), busy.pointer);
    const Graph graph(captured.get(), [&] { fill(reused, {}, captured); });
    graph.launch(captured.get());
    Event launched;
    launched.record(captured);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    EXPECT_FALSE(launched.ready() || launched.ready());
    EXPECT_TRUE(busy.gate.open());
}

} // namespace InCudaCaptureFaults
