// Fixtures for tests that run on the simulation and on a real GPU alike.
#pragma once

#include <Support/Basics.hpp>
#include <Support/Gpu.hpp>

#include <cuda_runtime_api.h>

#define EXPECT_CUDA(call) EXPECT_EQ(call, cudaSuccess)

inline void trimAll() {
    for (int device = 0; device < std::min(cudaDeviceCount(), 2); ++device) {
        CudaDeviceMemoryResource(device).trim();
        CudaPinnedMemoryResource(device).trim();
        CudaManagedMemoryResource(device).trim();
    }
}

/// For tests that start processes of their own.
class NeedsGpu : public testing::Test {
protected:
    void SetUp() override {
        // A fresh process must not start CUDA here, and its parent has checked.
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
    RawStream() { EXPECT_CUDA(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking)); }
    RawStream(const RawStream&) = delete;
    RawStream& operator=(const RawStream&) = delete;
    ~RawStream() { EXPECT_CUDA(cudaStreamDestroy(handle_)); }

    [[nodiscard]] cudaStream_t get() const { return handle_; }
    operator StreamRef() const { return handle_; }

private:
    cudaStream_t handle_ = nullptr;
};

using Captured = std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)>;

/// The graph of what `body` queues on the stream.
template <class Body>
Captured capture(cudaStream_t stream, Body body, cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal,
                 decltype(&cudaStreamBeginCapture) begin = cudaStreamBeginCapture) {
    cudaGraph_t graph = nullptr;
    EXPECT_CUDA(begin(stream, mode));
    try {
        body();
    } catch (...) {
        if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) {
            cudaGraphDestroy(graph);
        }
        throw;
    }
    if (cudaStreamEndCapture(stream, &graph) != cudaSuccess) {
        throw std::runtime_error("the capture was spoiled");
    }
    return {graph, cudaGraphDestroy};
}

/// An executable graph.
class Graph {
public:
    using Instantiate = cudaError_t (*)(cudaGraphExec_t*, cudaGraph_t, unsigned long long);

    explicit Graph(const Captured& graph, Instantiate instantiate = cudaGraphInstantiate) {
        EXPECT_CUDA(instantiate(&executable_, graph.get(), 0));
    }

    /// Takes the arguments of `capture`.
    template <class... Rest> Graph(cudaStream_t stream, Rest... rest) : Graph(capture(stream, rest...)) {}

    void update(const Captured& graph) const {
        cudaGraphExecUpdateResultInfo info{};
        EXPECT_CUDA(cudaGraphExecUpdate(executable_, graph.get(), &info));
    }

    Graph(const Graph&) = delete;
    Graph& operator=(const Graph&) = delete;
    ~Graph() { EXPECT_CUDA(cudaGraphExecDestroy(executable_)); }

    void launch(cudaStream_t stream) const {
        EXPECT_CUDA(cudaGraphLaunch(executable_, stream));
        cudaGetLastError(); // So that a failure here is not blamed on the next kernel.
    }

private:
    cudaGraphExec_t executable_ = nullptr;
};

// As code that is not linked with the library calls them.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" decltype(cudaStreamBeginCapture) __real_cudaStreamBeginCapture;
extern "C" std::remove_pointer_t<Graph::Instantiate> __real_cudaGraphInstantiate;
// NOLINTEND(bugprone-reserved-identifier)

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

    explicit StitchedBlock(const StreamRef& stream) : stream_(stream) {
        std::vector<Buffer> holes;
        for (std::size_t i = 0; i < pieces; ++i) {
            holes.emplace_back(piece, CudaDeviceMemoryResource(), stream);
            Gpu::write(walls_.emplace_back(piece, CudaDeviceMemoryResource(), stream).data(), piece, 50 + i,
                       stream.get());
        }
        holes.clear();
        block = Buffer(bytes, {}, stream);
    }

    StitchedBlock(const StitchedBlock&) = delete;
    StitchedBlock& operator=(const StitchedBlock&) = delete;

    ~StitchedBlock() {
        for (std::size_t i = 0; i < pieces; ++i) {
            Gpu::check(walls_[i].data(), piece, 50 + i, stream_.get());
        }
    }

    using Buffer = TensorBuffer<std::byte, CudaDeviceMemoryResource>;
    Buffer block;

private:
    StreamRef stream_;
    std::vector<Buffer> walls_;
};
