// The link options' guard: no executable that the program makes holds a user object, and its memory is safe all the
// same.
#include <Support/Graphs.hpp>

#include <thread>

// The names that a file compiled for per-thread default streams calls.
extern "C" {
decltype(cudaStreamEndCapture) cudaStreamEndCapture_ptsz;
decltype(cudaGraphInstantiateWithParams) cudaGraphInstantiateWithParams_ptsz;
decltype(cuStreamEndCapture) cuStreamEndCapture_ptsz;
decltype(cuGraphInstantiateWithParams) cuGraphInstantiateWithParams_ptsz;
}

namespace InCudaGraphGuardFaults {

using GraphGuardFaults = GpuTest;
using Device = CudaDeviceMemoryResource;

std::uint64_t riskyLaunches() {
    return Gpu::simulation() != nullptr ? Gpu::simulation()->launchesWithUserObjects.load() : 0;
}

template <class Result, class Parameters>
auto withParameters(Result (*instantiate)(cudaGraphExec_t*, cudaGraph_t, Parameters*)) {
    return [instantiate](cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long /*flags*/) {
        Parameters parameters{};
        return instantiate(made, graph, &parameters);
    };
}

template <class EndCapture> auto onNull(EndCapture end) {
    return [end](cudaStream_t /*perThread*/, cudaGraph_t* graph) { return end(nullptr, graph); };
}

/// The graph that `make` gives keeps its memory, holds no user object, and gives the memory back.
template <class Make> void expectGuarded(Make make) {
    const auto before = riskyLaunches();
    {
        const Graph graph = make();
        expectOwnMemory(graph, Device(), Stream());
        const Stream busy;
        Gpu::Gate gate(busy.get());
        graph.launch(busy.get());
    }
    EXPECT_EQ(riskyLaunches(), before);
    Device().trim();
    EXPECT_EQ(Device().statistics().heldBytes, 0U);
}

Captured fresh(const GraphCalls& calls = {}) {
    return capture(
        cudaStreamPerThread, [] { useBlock(Device(), cudaStreamPerThread, cudaStreamPerThread); },
        cudaStreamCaptureModeGlobal, calls);
}

TEST_F(GraphGuardFaults, EveryWayToEndInstantiateAndDestroyIsGuarded) {
    const std::vector<GraphCalls> ways{
        {},
        {.endCapture = onNull(cudaStreamEndCapture_ptsz),
         .instantiate = static_cast<decltype(&cudaGraphInstantiateWithFlags)>(cudaGraphInstantiate)},
        {.instantiate = withParameters(cudaGraphInstantiateWithParams)},
        {.instantiate = withParameters(cudaGraphInstantiateWithParams_ptsz)},
        {cuStreamEndCapture, cuGraphInstantiateWithFlags, cuGraphDestroy, cuGraphExecDestroy},
        {.endCapture = onNull(cuStreamEndCapture_ptsz), .instantiate = withParameters(cuGraphInstantiateWithParams)},
        {.instantiate = withParameters(cuGraphInstantiateWithParams_ptsz)}};
    for (const GraphCalls& calls : ways) {
        SCOPED_TRACE(&calls - ways.data());
        expectGuarded([&] { return Graph(fresh(calls), calls); });
    }
}

TEST_F(GraphGuardFaults, SoAreClones) {
    using Clone = std::function<int(cudaGraph_t*, cudaGraph_t)>;
    for (const Clone& clone : {Clone(cudaGraphClone), Clone(cuGraphClone)}) {
        expectGuarded([&] {
            cudaGraph_t made = nullptr;
            EXPECT_EQ(clone(&made, fresh().get()), 0);
            return Graph(Captured(made, cudaGraphDestroy));
        });
    }
}

TEST_F(GraphGuardFaults, SoIsAnUpdateByTheDriver) {
    const auto before = riskyLaunches();
    const Graph graph(fresh());
    CUgraphExecUpdateResultInfo info{};
    EXPECT_EQ(cuGraphExecUpdate(graph.get(), fresh().get(), &info), CUDA_SUCCESS);
    expectOwnMemory(graph, Device(), Stream());
    Device().trim();
    EXPECT_EQ(Device().statistics().heldBytes, BusyBlock::bytes);
    EXPECT_EQ(riskyLaunches(), before);
}

TEST_F(GraphGuardFaults, ANewGraphWithTheHandleOfOneThatOtherCodeDestroyedInheritsNothing) {
    using Create = std::function<int(cudaGraph_t*, unsigned)>;
    for (const Create& create : {Create(cudaGraphCreate), Create(cuGraphCreate)}) {
        Captured original = fresh({.destroyGraph = GraphCalls::foreign().destroyGraph});
        const Graph kept(original, GraphCalls::foreign());
        original.reset();
        cudaGraph_t empty = nullptr;
        EXPECT_EQ(create(&empty, 0), 0);
        static_cast<void>(Graph(Captured(empty, cudaGraphDestroy)));
        expectOwnMemory(kept, Device(), Stream());
    }
}

TEST_F(GraphGuardFaults, AGraphLaunchesWhileAnotherThreadWatchesItsStream) {
    const auto before = riskyLaunches();
    const Stream capturing;
    const Stream stream;
    const std::jthread watcher([&stream](const std::stop_token& stop) {
        for (Timeline& timeline = *StreamRef(stream).timeline(); !stop.stop_requested(); std::this_thread::yield()) {
            timeline.poll(timeline.now());
            stream.synchronize();
        }
    });
    const auto fresh = [&] {
        return capture(capturing.get(), [&] { useBlock(Device(), capturing, capturing.get()); });
    };
    for (int round = 0; round < (Gpu::simulation() != nullptr ? 20 : 2000) && !HasFailure(); ++round) {
        const Graph graph(fresh());
        for (int launch = 0; launch < 8; ++launch) {
            graph.launch(stream.get());
            if (launch == 3) {
                graph.update(fresh());
            }
        }
    }
    EXPECT_EQ(riskyLaunches(), before);
}

} // namespace InCudaGraphGuardFaults
