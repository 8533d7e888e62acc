#include <Mila/Compute/Cuda/Captures.hpp>
#include <Support/Graphs.hpp>

#include <future>
#include <list>

namespace InCudaGraphFaults {

using GraphFaults = GpuTest;
using Device = CudaDeviceMemoryResource;
using Bytes = StitchedBlock::Buffer;
constexpr std::size_t bytes = BusyBlock::bytes;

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

TEST_F(GraphFaults, Scenario22_AGraphKeepsNoMoreThanItUses) {
    const Stream stream;
    static_cast<void>(Bytes(100 * bytes, {}, stream));
    const Graph graph(stream.get(), [&] { useBlock(Device(), stream, stream.get()); });
    Device().trim();
    EXPECT_LE(Device().statistics().heldBytes, 8 * bytes); // The page around it.
}

TEST_F(GraphFaults, Scenario24_ABlockForgetsTheGraphsThatAreGone) {
    const Stream stream;
    const Bytes weights(bytes, {}, stream);
    std::weak_ptr<Timeline> first;
    for (int round = 0; round < 4; ++round, std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
        const Graph graph(stream.get(), [&] {
            weights.recordUse(stream);
            first = round == 0 ? Detail::processWide<Detail::Captures>().ofThisThread().at(0) : first;
        });
    }
    EXPECT_TRUE(first.expired());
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
    void* block = nullptr;
    std::optional<Graph> graph(std::in_place, stream.get(), [&] { block = useBlock(Device(), stream, stream.get()); });
    Gpu::Gate gate(stream.get());
    graph->launch(stream.get());
    graph.reset();
    std::this_thread::sleep_for(std::chrono::milliseconds(5)); // For CUDA to destroy the user object.
    const Stream other;
    EXPECT_NE(Bytes(bytes, {}, other).data(), block);
    EXPECT_TRUE(gate.open());
    Device().trim();
    EXPECT_EQ(Device().statistics().heldBytes, 0U);
}

TEST_F(GraphFaults, Scenario08_TheMemoryFollowsEveryCopyOfAGraph) {
    const Stream stream;
    const auto fresh = [&] { return capture(stream.get(), [&] { useBlock(Device(), stream, stream.get()); }); };
    const auto cloneOf = [](const Captured& graph) {
        cudaGraph_t clone = nullptr;
        EXPECT_CUDA(cudaGraphClone(&clone, graph.get()));
        return Captured(clone, cudaGraphDestroy);
    };
    Captured original = fresh();
    static_cast<void>(Graph(original));
    Device().trim();
    const Graph second(original);
    const Graph ofClone(cloneOf(fresh()));
    const Graph unseen(fresh(), GraphCalls::foreign());
    const Graph updated(fresh());
    updated.update(fresh());
    original.reset();
    for (const Graph* graph : {&second, &ofClone, &unseen, &updated}) {
        expectOwnMemory(*graph, Device(), stream);
    }
    Device().trim();
    EXPECT_EQ(Device().statistics().heldBytes, 4 * bytes);
}

TEST_F(GraphFaults, Scenario08_GraphsThatShareMemoryKeepItWhileItIsHeld) {
    const Stream stream;
    const auto memory = std::make_shared<Detail::GraphMemory>();
    std::list<Graph> graphs;
    while (graphs.size() < 3) {
        const Detail::Graphs::Loan loan(memory, [](cudaStream_t /*any*/) { return true; });
        graphs.emplace_back(stream.get(), [&] { useBlock(Device(), stream, stream.get()); });
    }
    EXPECT_EQ(Device().statistics().heldBytes, bytes);
    graphs.pop_back();
    expectOwnMemory(graphs.front(), Device(), stream);
}

} // namespace InCudaGraphFaults
