#include <Support/Cuda.hpp>
#include <Tensor/LayoutSuite.hpp>

namespace InCudaLayoutTest {

using Cpu = CpuMemoryResource;
using Device = CudaDeviceMemoryResource;
using Pinned = CudaPinnedMemoryResource;
using CudaLayouts = GpuTest;
using CudaLayoutsInAFreshProcess = NeedsGpu;
using SimulatedLayouts = NeedsSimulation;

template <class From, class To> void expectRandomLayouts(const StreamRef& stream) {
    const bool real = Gpu::simulation() == nullptr;
    expectLayoutsOfAllWords<From, To>(stream, real ? 60 : 12, real ? 20 : 7);
}

/// A square and its transpose, on the device.
struct Square {
    explicit Square(const StreamRef& stream)
        : from(bufferOf<Device>(counting(side * side), Shape(side, side), stream)), to({side, side}, {}, stream) {}

    void transpose(const StreamRef& stream) { copy(from.view().transposed(), to, stream); }
    [[nodiscard]] bool transposed(const StreamRef& stream) const { return contents<int>(to, stream)[3] == 3 * side; }

    static constexpr std::size_t side = 40;
    TensorBuffer<int, Device, 2> from;
    TensorBuffer<int, Device, 2> to;
};

TEST_F(CudaLayouts, OnTheDevice) { expectRandomLayouts<Device, Device>(Stream()); }
TEST_F(CudaLayouts, FromPageableMemory) { expectRandomLayouts<Cpu, Device>(RawStream()); }
TEST_F(CudaLayouts, ToPageableMemory) { expectRandomLayouts<Device, Cpu>({}); }
TEST_F(CudaLayouts, FromPinnedMemory) { expectRandomLayouts<Pinned, Device>({}); }
TEST_F(CudaLayouts, ToPinnedMemory) { expectRandomLayouts<Device, Pinned>(Stream()); }

TEST_F(CudaLayouts, ALargePageableCopyGoesInParts) {
    const Stream stream;
    constexpr std::size_t rows = 24'000;
    constexpr std::size_t width = 257;
    auto values = counting(rows * width);
    const auto part = TensorView<int, Cpu, 2>(values.data(), {rows, width}).slice(1, 1, width - 1);
    const auto wanted = contents<int>(part);
    TensorBuffer<int, Device, 2> buffer(part.shape(), {}, stream);
    copy(part, buffer, stream);
    fill(part, 0);
    copy(buffer, part, stream);
    EXPECT_LE(Pinned().statistics().peakLiveBytes, 8 * mebi);
    EXPECT_TRUE(contents<int>(buffer, stream) == wanted && values == counting(rows * width));
}

TEST_F(CudaLayouts, APageableCopyNeitherNeedsNorWaitsForPinnedMemory) {
    const Stream busy;
    void* block = Pinned().allocateAsync(2 * mebi, busy);
    Pinned().setLimit(Pinned().statistics().heldBytes);
    Gpu::Gate gate(busy.get());
    Pinned().deallocateAsync(block, 2 * mebi, busy);
    const Stream stream;
    auto values = counting(6);
    TensorBuffer<int, Device, 2> buffer({3, 2}, {}, stream);
    copy(TensorView<int, Cpu, 2>(values.data(), {2, 3}).transposed(), buffer, stream);
    EXPECT_THAT(contents<int>(buffer, stream), testing::ElementsAre(0, 3, 1, 4, 2, 5));
    EXPECT_TRUE(gate.open());

    Pinned().trim();
    Pinned().setLimit(0);
    expectLayouts<Cpu, Device, 2>(Stream(), 3, 5);
    expectLayouts<Device, Cpu, 2>(Stream(), 3, 5);
}

TEST_F(CudaLayouts, StridesReachPastFourGibibytes) {
    const Stream stream;
    TensorBuffer<std::uint8_t, Device, 2> large({3, 2 * gibi + 1}, {}, stream);
    const auto corner = large.view().slice(1, 2 * gibi - 1, 2);
    copy(bufferOf<Device>(std::vector<std::uint8_t>{1, 2, 3, 4, 5, 6}, Shape(2, 3), stream).view().transposed(), corner,
         stream);
    EXPECT_THAT(contents<std::uint8_t>(corner.slice(0, 2, 1), stream), testing::ElementsAre(3, 6));
}

TEST_F(CudaLayoutsInAFreshProcess, ATransposeCanBeCapturedAndIsOneLaunchOnceWarm) {
    inFreshProcess([] {
        const RawStream stream;
        Square square(stream);
        const Graph beforeLoading(stream.get(), [&] { square.transpose(stream); });
        square.transpose({});
        const auto graph = capture(stream.get(), [&] { square.transpose(stream); });
        std::size_t nodes = 0;
        EXPECT_CUDA(cudaGraphGetNodes(graph.get(), nullptr, &nodes));
        EXPECT_EQ(nodes, 1U);
        const Graph warm(graph);
        for (const Graph* each : {&beforeLoading, &warm}) {
            fill(square.to, 0, stream);
            each->launch(stream.get());
            EXPECT_TRUE(square.transposed(stream));
        }
    });
}

TEST_F(CudaLayoutsInAFreshProcess, TheFirstTransposeWaitsForNoKernel) {
    inFreshProcess([] {
        const Stream stream;
        Square square(stream);
        Gpu::Gate gate(stream.get());
        square.transpose(stream);
        EXPECT_TRUE(gate.open());
        EXPECT_TRUE(square.transposed(stream));
    });
}

TEST_F(SimulatedLayouts, TheFirstLeavesAnUnseenCaptureOfItsStreamSound) {
    inFreshProcess([] {
        const RawStream stream;
        Square square(stream);
        const auto unowned = [](auto& buffer) { return TensorView<int, Device, 2>(buffer.data(), buffer.shape()); };
        const Graph graph(
            stream.get(), [&] { copy(unowned(square.from).transposed(), unowned(square.to), stream); },
            cudaStreamCaptureModeGlobal, GraphCalls::foreign());
        graph.launch(stream.get());
        EXPECT_TRUE(square.transposed(stream));
    });
}

TEST_F(SimulatedLayouts, WithLazyLoadingTheKernelComesOnceTheStreamsAreIdle) {
    inFreshProcess([] {
        machine().loadsEagerly = false;
        const RawStream stream;
        const Stream other;
        Square square(stream);
        const auto calls = [&] {
            const std::uint64_t before = machine().calls;
            square.transpose(stream);
            return machine().calls - before;
        };
        Gpu::Gate gate(other.get());
        calls();
        const std::uint64_t withoutKernel = calls();
        EXPECT_TRUE(gate.open());
        EXPECT_CUDA(cudaDeviceSynchronize());
        calls();
        EXPECT_LE(calls() + Square::side / 2, withoutKernel);
    });
}

TEST_F(SimulatedLayouts, NeedNoPtxCompiler) {
    inFreshProcess([] {
        machine().compilesPtx = false;
        expectLayoutsOfAllWords<Device, Device>(Stream(), 4, 5);
    });
}

TEST_F(SimulatedLayouts, TakeAStreamOfAnotherDevice) {
    const Stream far(1);
    Square square({});
    for (const StreamRef& stream : {StreamRef(), StreamRef(far), StreamRef(far.get())}) {
        fill(square.to, 0);
        square.transpose(stream);
        EXPECT_TRUE(square.transposed(stream));
    }
}

} // namespace InCudaLayoutTest
