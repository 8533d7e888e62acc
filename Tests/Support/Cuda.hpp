// Fixtures for tests that run on the simulation and on a real GPU alike.
#pragma once

#include <Support/Basics.hpp>
#include <Support/Gpu.hpp>

#include <cuda.h>
#include <cuda_runtime_api.h>

#define EXPECT_CUDA(call) EXPECT_EQ(call, cudaSuccess)

inline void trimAll() {
    for (int device = 0; device < std::min(cudaDeviceCount(), 2); ++device) {
        CudaDeviceMemoryResource(device).trim();
        CudaPinnedMemoryResource(device).trim();
        CudaManagedMemoryResource(device).trim();
    }
}

inline std::size_t freeOnCard() {
    std::size_t free = 0;
    std::size_t total = 0;
    EXPECT_CUDA(cudaMemGetInfo(&free, &total));
    return free;
}

/// For tests that start processes of their own.
class NeedsGpu : public testing::Test {
protected:
    void SetUp() override {
        // A fresh process must not start CUDA here, and its parent has checked. Only this style lets it know itself.
        GTEST_FLAG_SET(death_test_style, "threadsafe");
        if (Gpu::simulation() == nullptr && !testing::internal::InDeathTestChild() && !cudaIsAvailable()) {
            GTEST_SKIP() << "this test needs a GPU, and there is none";
        }
    }
};

class NeedsSimulation : public testing::Test {
protected:
    void SetUp() override {
        if (Gpu::simulation() == nullptr) {
            GTEST_SKIP() << "one real GPU cannot show this: it runs on the simulation";
        }
    }

    static Gpu::Simulation& machine() { return *Gpu::simulation(); }
};

/// Starts with empty pools. At the end no pattern may have been wrong, and all memory must go back.
template <class Base> class WithEmptyPools : public Base {
protected:
    void SetUp() override {
        if (Base::SetUp(); !this->IsSkipped()) {
            trimAll();
            forEachPool([](const CudaResource& resource) { resource.resetPeaks(); });
        }
    }

    void TearDown() override {
        if (this->IsSkipped()) {
            return;
        }
        EXPECT_EQ(Gpu::wrongWords(), 0U);
        trimAll();
        forEachPool([](const CudaResource& resource) {
            resource.setLimit({});
            resource.setOutOfMemoryHandler({});
            EXPECT_EQ(resource.statistics().heldBytes, 0U) << resource.pool().name();
            EXPECT_NO_THROW(resource.pool().validate());
        });
        EXPECT_CUDA(cudaGetLastError());
    }

private:
    template <class Action> static void forEachPool(Action action) {
        action(CudaDeviceMemoryResource());
        action(CudaPinnedMemoryResource());
        action(CudaManagedMemoryResource());
    }
};

using GpuTest = WithEmptyPools<NeedsGpu>;
using SimulationTest = WithEmptyPools<NeedsSimulation>;

/// A stream that the user made, and that the library is told nothing about.
class RawStream {
public:
    explicit RawStream(unsigned flags = cudaStreamNonBlocking) {
        EXPECT_CUDA(cudaStreamCreateWithFlags(&handle_, flags));
    }
    RawStream(const RawStream&) = delete;
    RawStream& operator=(const RawStream&) = delete;
    ~RawStream() { EXPECT_CUDA(cudaStreamDestroy(handle_)); }

    [[nodiscard]] cudaStream_t get() const { return handle_; }
    operator StreamRef() const { return handle_; }

private:
    cudaStream_t handle_ = nullptr;
};

/// A function of the driver's, as code reaches it that is not linked with the library.
template <class Function> Function* unlinked(const char* name, unsigned version = 12000) {
    void* address = nullptr;
    EXPECT_CUDA(cudaGetDriverEntryPointByVersion(name, &address, version, cudaEnableLegacyStream, nullptr));
    return reinterpret_cast<Function*>(address);
}

/// How a program's graphs are made and destroyed.
struct GraphCalls {
    /// As code that the link options do not reach.
    static const GraphCalls& foreign() {
        static const GraphCalls calls{unlinked<decltype(cuStreamEndCapture)>("cuStreamEndCapture"),
                                      unlinked<decltype(cuGraphInstantiateWithFlags)>("cuGraphInstantiateWithFlags"),
                                      unlinked<decltype(cuGraphDestroy)>("cuGraphDestroy"),
                                      unlinked<decltype(cuGraphExecDestroy)>("cuGraphExecDestroy")};
        return calls;
    }

    std::function<int(cudaStream_t, cudaGraph_t*)> endCapture = cudaStreamEndCapture;
    std::function<int(cudaGraphExec_t*, cudaGraph_t, unsigned long long)> instantiate = cudaGraphInstantiateWithFlags;
    std::function<int(cudaGraph_t)> destroyGraph = cudaGraphDestroy;
    std::function<int(cudaGraphExec_t)> destroyExecutable = cudaGraphExecDestroy;
};

using Captured = std::unique_ptr<CUgraph_st, std::function<int(cudaGraph_t)>>;

/// The graph of what `body` queues on the stream.
template <class Body>
Captured capture(cudaStream_t stream, Body body, cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal,
                 const GraphCalls& calls = {}) {
    cudaGraph_t graph = nullptr;
    EXPECT_CUDA(cudaStreamBeginCapture(stream, mode));
    try {
        body();
    } catch (...) {
        if (calls.endCapture(stream, &graph) == 0) {
            calls.destroyGraph(graph);
        }
        cudaGetLastError();
        throw;
    }
    if (calls.endCapture(stream, &graph) != 0) {
        cudaGetLastError();
        throw std::runtime_error("the capture was spoiled");
    }
    return {graph, calls.destroyGraph};
}

/// An executable graph.
class Graph {
public:
    explicit Graph(const Captured& graph, const GraphCalls& calls = {}) : destroy_(calls.destroyExecutable) {
        EXPECT_EQ(calls.instantiate(&executable_, graph.get(), 0), 0);
    }

    template <class Body>
    Graph(cudaStream_t stream, Body body, cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal,
          const GraphCalls& calls = {})
        : Graph(capture(stream, body, mode, calls), calls) {}

    void update(const Captured& graph) const {
        cudaGraphExecUpdateResultInfo info{};
        EXPECT_CUDA(cudaGraphExecUpdate(executable_, graph.get(), &info));
    }

    Graph(const Graph&) = delete;
    Graph& operator=(const Graph&) = delete;
    ~Graph() { EXPECT_EQ(destroy_(executable_), 0); }

    void launch(cudaStream_t stream) const {
        EXPECT_CUDA(cudaGraphLaunch(executable_, stream));
        cudaGetLastError(); // So that a failure here is not blamed on the next kernel.
    }

    [[nodiscard]] cudaGraphExec_t get() const { return executable_; }

private:
    std::function<int(cudaGraphExec_t)> destroy_;
    cudaGraphExec_t executable_ = nullptr;
};

/// A block that a kernel has written, and that another will check once the gate opens.
struct BusyBlock {
    static constexpr std::size_t bytes = 4 * mebi;

    BusyBlock(void* block, cudaStream_t stream) : pointer(written(block, stream)), gate(stream) {
        Gpu::check(pointer, bytes, 1, stream);
    }

    void* pointer;
    Gpu::Gate gate;

private:
    static void* written(void* block, cudaStream_t stream) {
        Gpu::write(block, bytes, 1, stream);
        EXPECT_CUDA(cudaStreamSynchronize(stream));
        return block;
    }
};

/// Takes whatever the pool will hand to the stream, and overwrites it now.
inline void scribble(const CudaResource& resource, const StreamRef& stream, std::size_t bytes = BusyBlock::bytes) {
    std::array<void*, 4> blocks{};
    for (void*& block : blocks) {
        block = resource.allocateAsync(bytes, stream);
        Gpu::write(block, bytes, 999, stream.get());
    }
    EXPECT_CUDA(cudaStreamSynchronize(stream.get()));
    for (void* block : blocks) {
        resource.deallocateAsync(block, bytes, stream);
    }
}

/// A block that only a stitch can serve without growth: its pages lie between live ones.
class StitchedBlock {
public:
    static constexpr std::size_t piece = 8 * mebi;
    static constexpr std::size_t pieces = 4;
    static constexpr std::size_t bytes = piece * pieces;

    /// The walls have a pattern in so many bytes of every step.
    struct Watch {
        std::size_t bytes;
        std::size_t step;
    };

    explicit StitchedBlock(const StreamRef& stream, Watch watch = {piece, piece}) : stream_(stream), watch_(watch) {
        std::vector<Buffer> holes;
        for (std::size_t i = 0; i < pieces; ++i) {
            holes.emplace_back(piece, CudaDeviceMemoryResource(), stream);
            walls_.emplace_back(piece, CudaDeviceMemoryResource(), stream);
            onWall(i, Gpu::write);
        }
        holes.clear();
        block = Buffer(bytes, {}, stream);
    }

    StitchedBlock(const StitchedBlock&) = delete;
    StitchedBlock& operator=(const StitchedBlock&) = delete;

    ~StitchedBlock() {
        for (std::size_t i = 0; i < pieces; ++i) {
            onWall(i, Gpu::check);
        }
    }

    using Buffer = TensorBuffer<std::byte, CudaDeviceMemoryResource>;
    Buffer block;

private:
    template <class Kernel> void onWall(std::size_t wall, Kernel kernel) {
        for (std::size_t at = 0; at < piece; at += watch_.step) {
            kernel(walls_[wall].data() + at, watch_.bytes, 50 + wall + at, stream_.get());
        }
    }

    StreamRef stream_;
    Watch watch_;
    std::vector<Buffer> walls_;
};
