// The stream and the memory that the user meant.
#include <Mila/Compute/Cuda/Driver.hpp>
#include <Support/Cuda.hpp>
#include <Tensor/CopySuite.hpp>

#include <future>

namespace InCudaMeaningFaults {

using FreshMeaningFaults = NeedsGpu;
using MeaningFaults = GpuTest;
using OtherDeviceFaults = SimulationTest;
using Cpu = CpuMemoryResource;
using Device = CudaDeviceMemoryResource;
constexpr std::size_t bytes = BusyBlock::bytes;

/// CPU memory of which a part is registered with CUDA.
struct Registered {
    explicit Registered(std::size_t from = 0, std::size_t to = bytes) : first(from / sizeof(int)) {
        EXPECT_CUDA(cudaHostRegister(start + first, to - from, 0));
    }
    Registered(const Registered&) = delete;
    Registered& operator=(const Registered&) = delete;

    ~Registered() {
        EXPECT_CUDA(cudaHostUnregister(start + first));
        Cpu().deallocate(start, bytes);
    }

    std::size_t first;
    int* start = static_cast<int*>(Cpu().allocate(bytes, 64 * kibi));
    TensorView<int, Cpu, 2> view{start, {kibi, kibi}};
};

/// Keeps a stream busy for a moment.
struct Delay {
    explicit Delay(const auto& stream) : gate(stream.get()) {}

    Gpu::Gate gate;
    std::future<bool> opener = std::async(
        std::launch::async, [this] { return std::this_thread::sleep_for(std::chrono::milliseconds(30)), gate.open(); });
};

TEST_F(MeaningFaults, RegisteredMemoryThatIsGivenAsCpuMemoryMayBeChangedOnReturn) {
    const Stream stream;
    TensorBuffer<int, Device, 2> device({kibi, kibi}, {}, stream);
    for (const std::size_t part : {bytes, bytes / 2}) {
        const Registered host(0, part);
        std::fill_n(host.start, mebi, 1);
        const Delay delay(stream);
        copy(host.view, device, stream);
        std::fill_n(host.start, mebi, 2);
        EXPECT_TRUE(contents<int>(device, stream) == std::vector(mebi, 1));
    }
}

TEST_F(MeaningFaults, AndReadOnReturn) {
    const Stream stream;
    const Registered host;
    TensorBuffer<int, Device, 2> device({kibi, kibi}, {}, stream);
    const Delay delay(stream);
    fill(device, 3, stream);
    copy(device, host.view, stream);
    EXPECT_EQ(host.view(kibi - 1, kibi - 1), 3);
}

TEST_F(MeaningFaults, TheHostsWorkOnItFollowsTheStream) {
    const Stream stream;
    const Registered host;
    TensorBuffer<int, Cpu, 2> plain({kibi, kibi});
    TensorBuffer<int, Device, 2> device({kibi, kibi}, {}, stream);
    const auto afterWriting = [&](int byte, const auto& call) {
        const Delay delay(stream);
        EXPECT_CUDA(cudaMemsetAsync(device.data(), byte, bytes, stream.get()));
        EXPECT_CUDA(cudaMemcpyAsync(host.start, device.data(), bytes, cudaMemcpyDefault, stream.get()));
        call();
        stream.synchronize();
    };
    afterWriting(1, [&] { copy(host.view, plain, stream); });
    EXPECT_EQ(plain(5, 5), 0x01010101);
    afterWriting(2, [&] { copy(host.view.transposed(), device, stream); });
    EXPECT_EQ(contents<int>(device, stream)[5], 0x02020202);
    afterWriting(3, [&] { std::async(std::launch::async, [&] { fill(host.view, 4); }).get(); });
    EXPECT_EQ(host.view(5, 5), 4);
}

#ifdef __linux__
TEST_F(FreshMeaningFaults, AlsoWithoutAStreamBeforeTheLibraryHasUsedCuda) {
    inFreshProcess([] {
        if (Gpu::simulation() != nullptr) {
            TestSystem::withPlugin("plugin-driver", "cuCtxGetCurrent", [](void* /*function*/) {});
        }
        const Registered host;
        TensorBuffer<int, Cpu, 2> plain({kibi, kibi});
        void* device = nullptr;
        EXPECT_CUDA(cudaMalloc(&device, bytes));
        const RawStream stream;
        EXPECT_CUDA(cudaMemsetAsync(device, 1, bytes, stream.get()));
        const Delay delay(stream);
        EXPECT_CUDA(cudaMemcpyAsync(host.start, device, bytes, cudaMemcpyDefault, stream.get()));
        EXPECT_FALSE(Detail::driverIsInUse());
        copy(host.view, plain);
        EXPECT_EQ(plain(5, 5), 0x01010101);
        EXPECT_CUDA(cudaFree(device));
    });
}
#endif

TEST_F(MeaningFaults, AlsoWhereOnlyItsWholePagesAreRegistered) {
    const Stream stream;
    const Registered host(4 * kibi, bytes - 4 * kibi);
    const auto unaligned = host.view.reshaped(Shape(mebi)).slice(0, 100, mebi - 200);
    TensorBuffer<int, Device> device(kibi, {}, stream);
    TensorBuffer<int, Cpu> plain(unaligned.size());
    const Delay delay(stream);
    fill(device, 9, stream);
    EXPECT_CUDA(cudaMemcpyAsync(&unaligned(5000), device.data(), device.bytes(), cudaMemcpyDefault, stream.get()));
    copy(unaligned, plain, stream);
    EXPECT_EQ(plain(5000), 9);
}

TEST_F(MeaningFaults, BlocksAreAlignedAsCudaMallocsAre) {
    const auto expectAligned = []<class R>(const R& resource) {
        std::vector<TensorBuffer<char, R>> all;
        for (std::size_t size = 4000; size <= 80'000; size += 4000) {
            EXPECT_EQ(Detail::toAddress(all.emplace_back(size, resource).data()) % 512, 0U);
        }
    };
    expectAligned(Device());
    expectAligned(CudaManagedMemoryResource());
    expectAligned(CudaPinnedMemoryResource());
}

TEST_F(MeaningFaults, AFreeOnABlocksOwnStreamNeedsNoHandle) {
    std::optional<RawStream> raw(std::in_place);
    BusyBlock busy(Device().allocateAsync(bytes, *raw), raw->get());
    raw.reset();
    const Stream current;
    Device().deallocateOnOwnStream(busy.pointer, bytes, current);
    scribble(Device(), current);
    EXPECT_TRUE(busy.gate.open());
    EXPECT_EQ(Device().statistics().liveBytes, 0U);
}

TEST_F(OtherDeviceFaults, ANullStreamCountsOnTheCurrentDeviceAndOnThePools) {
    for (const int running : {0, 1}) {
        EXPECT_CUDA(cudaSetDevice(0));
        void* block = Device(1).allocateAsync(bytes, nullptr);
        EXPECT_CUDA(cudaSetDevice(running));
        BusyBlock busy(block, nullptr);
        EXPECT_CUDA(cudaSetDevice(0));
        Device(1).deallocateAsync(block, bytes, nullptr);
        EXPECT_CUDA(cudaSetDevice(1 - running));
        scribble(Device(1), nullptr);
        EXPECT_TRUE(busy.gate.open());
        EXPECT_EQ(Gpu::wrongWords(), 0U);
    }
    EXPECT_CUDA(cudaSetDevice(0));
}

TEST_F(OtherDeviceFaults, OneCallOpensAPoolToAllPeers) {
    const StitchedBlock::Buffer block(1, Device(1));
    Device(1).enablePeerAccess();
    EXPECT_TRUE(machine().reachable(block.data(), 0));
}

} // namespace InCudaMeaningFaults
