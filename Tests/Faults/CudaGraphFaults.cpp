#include <Support/Cuda.hpp>

#include <future>
#include <list>

// As code that is not linked with the library calls it.
extern "C" decltype(cudaStreamBeginCapture) __real_cudaStreamBeginCapture; // NOLINT(bugprone-reserved-identifier)

namespace {

using GraphFaults = GpuTest;
using Device = CudaDeviceMemoryResource;
using Bytes = StitchedBlock::Buffer;
constexpr std::size_t bytes = BusyBlock::bytes;

/// Allocates, writes, checks and frees.
void useBlock(const CudaResource& resource, const StreamRef& order, cudaStream_t stream) {
    void* block = resource.allocateAsync(bytes, order);
    Gpu::write(block, bytes, 7, stream);
    Gpu::check(block, bytes, 7, stream);
    resource.deallocateAsync(block, bytes, order);
}

/// Runs the graph while other live blocks hold a pattern that it would destroy.
void expectOwnMemory(const Graph& graph, const CudaResource& resource, const StreamRef& stream) {
    for (int round = 0; round < 2; ++round, resource.trim()) {
        std::array<void*, 4> others{};
        for (void*& other : others) {
            Gpu::write(other = resource.allocateAsync(bytes, stream), bytes, 8, stream.get());
        }
        graph.launch(stream.get());
        for (void* other : others) {
            Gpu::check(other, bytes, 8, stream.get());
            resource.deallocateAsync(other, bytes, stream);
        }
        EXPECT_EQ(Gpu::wrongWords(), 0U);
    }
    graph.launch(stream.get());
    EXPECT_EQ(Gpu::wrongWords(), 0U);
}

TEST_F(GraphFaults, Scenario07_ACaptureStaysValidThroughEveryKindOfCall) {
    const auto expectValid = [](const StreamRef& stream) {
        const Graph graph(stream.get(), [&] {
            useBlock(Device(), stream, stream.get());
            useBlock(Device(), {}, stream.get());
            useBlock(CudaPinnedMemoryResource(), stream, stream.get());
            useBlock(CudaManagedMemoryResource(), stream, stream.get());
            Gpu::write(StitchedBlock(stream).block.data(), StitchedBlock::bytes, 1, stream.get());
            Device().trim();
        });
        graph.launch(stream.get());
        EXPECT_EQ(Gpu::wrongWords(), 0U);
    };
    expectValid(Stream());
    expectValid(RawStream());
    expectValid(cudaStreamPerThread);
}

TEST_F(GraphFaults, Scenario07_ACaptureStaysValidWhileAnotherThreadUsesThePools) {
    const Stream stream;
    const Stream elsewhere;
    useBlock(Device(), stream, stream.get());
    const Graph graph(stream.get(), [&] {
        useBlock(Device(), stream, stream.get());
        std::async(std::launch::async, [&] {
            for (int round = 0; round < 2; ++round) {
                useBlock(Device(), elsewhere, elsewhere.get());
                useBlock(Device(), {}, elsewhere.get());
                useBlock(CudaPinnedMemoryResource(), elsewhere, elsewhere.get());
                trimAll();
            }
        }).get();
    });
    graph.launch(stream.get());
    EXPECT_EQ(Gpu::wrongWords(), 0U);
}

TEST_F(GraphFaults, Scenario07_ACaptureReusesItsOwnFreesAndMayForkToOtherStreams) {
    const Stream stream;
    const Stream branch;
    Event forked;
    Event joined;
    const Graph graph(stream.get(), [&] {
        forked.record(stream);
        branch.wait(forked);
        for (int step = 0; step < 10; ++step) {
            useBlock(Device(), stream, stream.get());
            useBlock(Device(), branch, branch.get());
        }
        joined.record(branch);
        stream.wait(joined);
    });
    EXPECT_EQ(Device().statistics().heldBytes, 2 * bytes);
    expectOwnMemory(graph, Device(), branch);
}

TEST_F(GraphFaults, Scenario07_WhatAGraphCannotHoldIsRefusedClearly) {
    const Stream stream;
    TensorBuffer<std::byte, CpuMemoryResource> pageable(100);
    Bytes target(100, {}, stream);
    const Graph graph(stream.get(), [&] {
        EXPECT_THAT([&] { copy(pageable, target, stream); },
                    ThrowsMessage<std::logic_error>(HasSubstr("use pinned memory")));
        EXPECT_THAT([&] { fill(target, {}); }, ThrowsMessage<std::logic_error>(HasSubstr("pass a stream")));
    });
}

TEST_F(GraphFaults, Scenario07_AnAnnouncementIsRefusedLikeACapture) {
    Bytes buffer(1);
    const auto notice = announceCapture();
    EXPECT_THAT([&] { fill(buffer, {}); }, ThrowsMessage<std::logic_error>(HasSubstr("open capture")));
}

TEST_F(GraphFaults, Scenario22_ACaptureGetsWhatWasFreedBeforeIt) {
    const RawStream raw;
    Device().setLimit(bytes);
    for (const StreamRef& warmUp : {StreamRef(), StreamRef(raw)}) {
        for (int step = 0; step < 300; ++step) {
            Device().deallocateAsync(Device().allocateAsync(bytes, warmUp), bytes, warmUp);
        }
        const Stream stream;
        Graph(stream.get(), [&] { useBlock(Device(), stream, stream.get()); }).launch(stream.get());
        EXPECT_EQ(Gpu::wrongWords(), 0U);
        Device().trim();
    }
}

TEST_F(GraphFaults, Scenario08_AGraphsMemoryStaysItsOwn) {
    const auto expectKept = [](const CudaResource& resource, const StreamRef& stream, const StreamRef& order) {
        useBlock(resource, order, stream.get()); // The fast path is warm.
        const Graph graph(stream.get(), [&] { useBlock(resource, order, stream.get()); });
        expectOwnMemory(graph, resource, stream);
    };
    const Stream stream;
    const RawStream raw;
    expectKept(Device(), stream, stream);
    expectKept(Device(), raw, raw);
    expectKept(Device(), stream, {});
    expectKept(CudaPinnedMemoryResource(), stream, stream);
}

TEST_F(GraphFaults, Scenario08_SoDoesThatOfAnAnnouncedCapture) {
    const Stream stream;
    useBlock(Device(), stream, stream.get());
    auto notice = announceCapture();
    const Graph graph(
        stream.get(), [&] { useBlock(Device(), stream, stream.get()); }, cudaStreamCaptureModeGlobal,
        __real_cudaStreamBeginCapture);
    notice.reset();
    expectOwnMemory(graph, Device(), stream);
}

TEST_F(GraphFaults, Scenario08_SoDoesABlockThatCrossesTheCapturesEdge) {
    const Stream stream;
    Bytes fromBefore(bytes, {}, stream);
    Bytes filled(bytes, {}, stream);
    Bytes untilAfter;
    Bytes unordered;
    const Graph graph(stream.get(), [&] {
        untilAfter = Bytes(bytes, {}, stream);
        Gpu::write(fromBefore.data(), bytes, 7, stream.get());
        Gpu::write(untilAfter.data(), bytes, 7, stream.get());
        fill(filled, {}, stream);
        Gpu::write((unordered = Bytes(bytes)).data(), bytes, 7, stream.get());
        fromBefore = {};
    });
    untilAfter = {};
    unordered = {};
    filled = {};
    expectOwnMemory(graph, Device(), stream);
}

TEST_F(GraphFaults, Scenario08_TheMemoryGoesBackWhenTheGraphAndItsLaunchesEnd) {
    const Stream stream;
    std::optional<Graph> graph(std::in_place, stream.get(), [&] { useBlock(Device(), stream, stream.get()); });
    Gpu::Gate gate(stream.get());
    graph->launch(stream.get());
    graph.reset();
    Device().trim();
    EXPECT_EQ(Device().statistics().heldBytes, bytes);
    EXPECT_TRUE(gate.open());
    stream.synchronize();
    Device().trim();
    EXPECT_EQ(Device().statistics().heldBytes, 0U);
}

TEST_F(GraphFaults, Scenario08_GraphsThatShareMemoryKeepItUntilTheLastIsGone) {
    const Stream stream;
    std::shared_ptr<void> memory;
    std::list<Graph> graphs;
    while (graphs.size() < 3) {
        const auto notice = Detail::announceSharedCapture(memory, [](cudaStream_t /*any*/) { return true; });
        graphs.emplace_back(stream.get(), [&] { useBlock(Device(), stream, stream.get()); });
    }
    EXPECT_EQ(Device().statistics().heldBytes, bytes);
    memory.reset();
    graphs.pop_front();
    graphs.pop_back();
    expectOwnMemory(graphs.front(), Device(), stream);
}

TEST_F(GraphFaults, Scenario08_AGraphLaunchesWhileAnotherThreadFencesItsStream) {
    const Stream capturing;
    const Stream stream;
    const std::jthread fencer([timeline = StreamRef(stream).timeline()](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
            timeline->poll(timeline->now());
            std::this_thread::yield();
        }
    });
    for (int round = 0; round < (Gpu::simulation() != nullptr ? 20 : 4000) && !HasFailure(); ++round) {
        const Graph graph(capturing.get(), [&] { useBlock(Device(), capturing, capturing.get()); });
        for (int launch = 0; launch < 4; ++launch) {
            graph.launch(stream.get());
        }
    }
}

} // namespace
