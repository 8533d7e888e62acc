#include <Mila/Compute/Platform/Limits.hpp>
#include <Support/Cuda.hpp>

#ifdef __linux__
#include <sys/resource.h>
#include <sys/wait.h>
#endif

#include <thread>

namespace InCudaProcessFaults {

using ProcessFaults = NeedsGpu;
using MachineFaults = NeedsSimulation;
using DeviceFaults = SimulationTest;
using LifetimeFaults = GpuTest;
using Device = CudaDeviceMemoryResource;
using Bytes = StitchedBlock::Buffer;
using Cause = CudaError::Cause;

bool hasContext(int device) {

    unsigned flags = 0;
    int active = 0;
    EXPECT_EQ(
        unlinked<decltype(cuDevicePrimaryCtxGetState)>("cuDevicePrimaryCtxGetState", 7000)(device, &flags, &active),
        CUDA_SUCCESS);
    return active != 0;
}

void expectOnlyCpuWorks(Cause cause, const char* message) {
    const auto refused = testing::Throws<CudaError>(
        AllOf(testing::Property(&CudaError::cause, cause), testing::Property(&CudaError::what, HasSubstr(message))));
    EXPECT_THAT([] { return Bytes(1); }, refused);
    EXPECT_THAT([] { return Stream(); }, refused);
    EXPECT_FALSE(cudaIsAvailable());
    EXPECT_EQ((std::vector<int, TensorAllocator<int, CpuMemoryResource>>(1000, 4).back()), 4);
}

void useAllMemories(int device = 0) {
    const Stream stream(device);
    TensorBuffer<int, Device> first(mebi, Device(device), stream);
    TensorBuffer<int, CudaManagedMemoryResource> second(mebi, CudaManagedMemoryResource(device), stream);
    TensorBuffer<int, CudaPinnedMemoryResource> third(mebi, CudaPinnedMemoryResource(device), stream);
    TensorBuffer<int, CpuMemoryResource> fourth(mebi);
    fill(fourth, 6);
    copy(fourth, first);
    copy(first, second, stream);
    copy(second, third, stream);
    stream.synchronize();
    EXPECT_EQ(third(mebi - 1), 6);
}

TEST_F(DeviceFaults, Scenario11_AnotherDevicesMemoryLeavesTheCurrentDeviceAlone) {
    EXPECT_CUDA(cudaSetDevice(0));
    const Bytes onDevice(mebi, Device(1), Stream(1));
    const TensorBuffer<int, CudaManagedMemoryResource> managed(1, CudaManagedMemoryResource(1));
    EXPECT_EQ(machine().deviceOf(onDevice.data()), 1);
    EXPECT_EQ(machine().deviceOf(managed.data()), 1);
    int current = -1;
    EXPECT_CUDA(cudaGetDevice(&current));
    EXPECT_EQ(current, 0);
}

TEST_F(DeviceFaults, Scenario11_WhereNoDeviceIsNamedItIsTheStreamsOrTheCurrentOne) {
    EXPECT_EQ(machine().deviceOf(Bytes(1, {}, Stream(1)).data()), 1);
    EXPECT_CUDA(cudaSetDevice(1));
    EXPECT_EQ(machine().deviceOf(Bytes(1).data()), 1);
    EXPECT_EQ(Stream().device(), 1);
    EXPECT_CUDA(cudaSetDevice(0));
}

TEST_F(MachineFaults, Scenario17_AResetAlsoEndsItsGraphs) {
    inFreshProcess([] {
        const auto metadataAfter = [](int resets) {
            for (; resets > 0; --resets) {
                const Stream stream;
                const auto allocate = [&] { static_cast<void>(StitchedBlock::Buffer(kibi, {}, stream)); };
                cudaGraphExec_t neverDestroyed = nullptr;
                EXPECT_CUDA(cudaGraphInstantiate(&neverDestroyed, capture(stream.get(), allocate).get(), 0));
                EXPECT_CUDA(cudaDeviceReset());
            }
            return Device().pool().metadataBytes();
        };
        const std::size_t early = metadataAfter(3);
        EXPECT_EQ(metadataAfter(10), early);
    });
}

TEST_F(MachineFaults, Scenario17_AResetOrAStreamsEndAlsoEndsItsCapture) {
    for (const bool reset : {true, false}) {
        inFreshProcess([=] {
            cudaStream_t stream = nullptr;
            EXPECT_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
            EXPECT_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
            EXPECT_CUDA(reset ? cudaDeviceReset() : cudaStreamDestroy(stream));
            useAllMemories();
            EXPECT_FALSE(Device().pool().diverted());
        });
    }
}

TEST_F(DeviceFaults, Scenario11_ADefaultStreamOfEitherDeviceIsWaitedFor) {
    BusyBlock busy(Device(1).allocateAsync(BusyBlock::bytes, cudaStream_t{}), nullptr);
    Device(1).deallocateAsync(busy.pointer, BusyBlock::bytes, cudaStream_t{});
    scribble(Device(1), Stream(1));
    EXPECT_TRUE(busy.gate.open());
}

TEST_F(MachineFaults, Scenario11_PeersReachPooledMemoryOnceAllowed) {
    for (const bool virtualMemory : {true, false}) {
        inFreshProcess([=] {
            machine().virtualMemory = virtualMemory;
            const Bytes earlier(mebi);
            EXPECT_FALSE(machine().reachable(earlier.data(), 1));
            Device().enablePeerAccess(1);
            Device().enablePeerAccess(1);
            const Stream stream;
            EXPECT_TRUE(machine().reachable(earlier.data(), 1));
            EXPECT_TRUE(machine().reachable(StitchedBlock(stream).block.data(), 1));
        });
    }
}

TEST_F(ProcessFaults, Scenario12_PropertiesAndResourceHandlesMakeNoContext) {
    inFreshProcess([] {
        EXPECT_FALSE(allDevices().empty());
        Device().trim();
        EXPECT_EQ(CudaPinnedMemoryResource().statistics().heldBytes, 0U);
        EXPECT_FALSE(hasContext(0));
        EXPECT_GE(deviceWithMostFreeMemory(), 0);
        EXPECT_FALSE(hasContext(0));
        const Stream stream;
        EXPECT_TRUE(hasContext(0));
    });
}

TEST_F(MachineFaults, Scenario12_WorkOnOneDeviceMakesNoContextOnAnother) {
    inFreshProcess([] {
        useAllMemories(1);
        Device(1).deallocate(Device(1).allocate(1), 1);
        Device(1).trim();
        EXPECT_FALSE(hasContext(0));
    });
}

TEST_F(MachineFaults, Scenario13_WithoutAFitDriverCpuMemoryWorksAndCudaNamesTheCause) {
    inFreshProcess([] { machine().driverVersion = 0, expectOnlyCpuWorks(Cause::noDriver, "no NVIDIA driver"); });
    inFreshProcess([] { machine().driverVersion = 11080, expectOnlyCpuWorks(Cause::oldDriver, "supports CUDA 11.8"); });
}

TEST_F(ProcessFaults, Scenario13_WithoutAGpuCpuMemoryWorksAndCudaNamesTheCause) {
    const ScopedVariable hidden("CUDA_VISIBLE_DEVICES", "");
    inFreshProcess([] {
        if (Gpu::simulation() != nullptr) {
            Gpu::simulation()->deviceCount = 0;
        }
        expectOnlyCpuWorks(Cause::noDevice, "no GPU");
    });
}

TEST_F(ProcessFaults, Scenario14_StaticsMayOutliveTheRuntime) {
    inFreshProcess([] {
        // Made before the runtime starts, and so destroyed after it ends.
        static std::optional<Stream> stream;
        static std::optional<Event> event;
        static Bytes device;
        static Bytes unordered;
        static TensorBuffer<int, CudaPinnedMemoryResource> pinned;
        static TensorBuffer<int, CpuMemoryResource> host;
        device = Bytes(mebi, {}, stream.emplace());
        unordered = Bytes(mebi);
        pinned = decltype(pinned)(1, {}, *stream);
        host = decltype(host)(1);
        event.emplace().record(*stream);
        Gpu::write(device.data(), mebi, 1, stream->get());
    });
}

TEST_F(LifetimeFaults, Scenario15_BuffersOutliveTheirResource) {
    const Stream stream;
    auto resource = std::make_unique<Device>();
    auto budget = std::make_unique<Budget<Device>>("gone", mebi, *resource);
    TensorBuffer<int, Budget<Device>> buffer(kibi, *budget, stream);
    Gpu::write(buffer.data(), buffer.bytes(), 1, stream.get());
    budget.reset();
    resource.reset();
    Device().trim();
    Gpu::check(buffer.data(), buffer.bytes(), 1, stream.get());
    EXPECT_EQ(Device().statistics().liveBytes, buffer.bytes());
}

#ifdef __linux__
TEST_F(ProcessFaults, Scenario16_AForkedChildHasCpuMemoryAndIsRefusedTheGpu) {
    inFreshProcess([] {
        std::optional<Stream> stream(std::in_place);
        Bytes kept(mebi, {}, *stream);
        Gpu::write(kept.data(), mebi, 1, stream->get());
        static_cast<void>(Bytes(mebi, {}, *stream));
        const Device resource;
        const std::jthread busy([](const std::stop_token& stop) {
            for (const CpuMemoryResource cpu; !stop.stop_requested(); cpu.trim()) {
                cpu.deallocate(cpu.allocate(4 * mebi), 4 * mebi);
            }
        });
        for (int round = 0, status = 0; round < 20; ++round) {
            if (fork() == 0) {
                alarm(10);
                expectOnlyCpuWorks(Cause::forked, "forked");
                EXPECT_THROW(static_cast<void>(resource.allocateAsync(mebi, *stream)), CudaError);
                CpuMemoryResource().trim();
                kept = {};
                stream.reset();
                _exit(HasFailure() ? 1 : 0);
            }
            wait(&status);
            ASSERT_EQ(status, 0);
        }
        Gpu::check(kept.data(), mebi, 1, stream->get());
        EXPECT_EQ(Gpu::wrongWords(), 0U);
    });
}

TEST_F(ProcessFaults, AForkedChildSharesPinnedMemory) {
    inFreshProcess([] {
        TensorBuffer<int, CudaPinnedMemoryResource> table(mebi);
        table(5000) = 42;
        if (fork() == 0) {
            table(6000) = table(5000) + 1;
            _exit(0);
        }
        int status = -1;
        wait(&status);
        EXPECT_EQ(status, 0);
        EXPECT_EQ(table(6000), 43);
    });
}

TEST_F(ProcessFaults, AChildWaitsForNoLockOfTheThreadsThatUsedTheGpu) {
    inFreshProcess([] {
        const Budget budget("shared", gibi, Device());
        const std::jthread busy([&](const std::stop_token& stop) {
            for (; !stop.stop_requested(); trimAll()) {
                static_cast<void>(TensorBuffer<char, Budget<Device>>(4 * mebi, budget, Stream()));
            }
        });
        const Device resource;
        for (int round = 0, status = 0; round < 40; ++round) {
            std::optional<Stream> stream(std::in_place);
            TensorBuffer<char, Budget<Device>> kept(mebi, budget, *stream);
            if (fork() == 0) {
                alarm(10);
                const bool counted = resource.statistics().liveBytes >= mebi;
                kept = {};
                stream.reset();
                _exit(counted ? 0 : 1);
            }
            wait(&status);
            ASSERT_EQ(status, 0);
        }
    });
}

TEST_F(ProcessFaults, UnderALimitOnAddressesStreamsLeaveTheProgramItsRoom) {
    SKIP_UNDER_QEMU("ignores limits on addresses")
    inFreshProcess([] {
        const std::array<Stream, 8> streams{Stream(), Stream(), Stream(), Stream(),
                                            Stream(), Stream(), Stream(), Stream()};
        std::size_t pages = 0;
        std::ifstream("/proc/self/statm") >> pages;
        const std::size_t room = 2 * CudaDeviceProps::of(0).totalGlobalMem + 4 * gibi;
        const rlim_t most = pages * static_cast<std::size_t>(getpagesize()) + room;
        const rlimit limit{most, most};
        ASSERT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
        std::vector<Bytes> blocks;
        std::ranges::transform(streams, std::back_inserter(blocks),
                               [](const Stream& stream) { return Bytes(2 * mebi, {}, stream); });
        EXPECT_GT(Detail::System::addressRoom(), room - 4 * gibi);
    });
}
#endif

TEST_F(ProcessFaults, AStreamThatOutlivesAResetIsNeverAsked) {
    inFreshProcess([] {
        for (int round = 0; round < 3; ++round) {
            const Stream stream;
            Gpu::write(Bytes(mebi, {}, stream).data(), mebi, 1, stream.get());
            void* block = Device().allocateAsync(mebi, stream);
            const Device resource;
            EXPECT_CUDA(cudaDeviceReset());
            EXPECT_FALSE(StreamRef(stream).usable());
            resource.deallocateAsync(block, mebi, stream);
        }
    });
}

TEST_F(ProcessFaults, Scenario17_AfterAResetNoStaleAddressIsHandedOut) {
    inFreshProcess([] {
        useAllMemories();
        const Stream old;
        const Bytes survivor(mebi, {}, old);
        const TensorBuffer<int, CudaManagedMemoryResource> managed(mebi, {}, old);
        Gpu::write(Bytes(mebi, {}, old).data(), mebi, 1,
                   old.get()); // The runtime resets only a device that it has used.
        EXPECT_CUDA(cudaDeviceReset());
        EXPECT_EQ(Device().statistics().heldBytes + CudaPinnedMemoryResource().statistics().heldBytes, 0U);
        useAllMemories();
        Bytes fresh(mebi, {}, old);
        EXPECT_NE(fresh.data(), survivor.data());
        Gpu::write(fresh.data(), mebi, 1, nullptr);
        Gpu::check(fresh.data(), mebi, 1, nullptr);
        EXPECT_EQ(Gpu::wrongWords(), 0U);
    });
}

TEST_F(LifetimeFaults, Scenario18_SharedObjectsShareOnePool) {
    void* onDevice = nullptr;
    void* onCpu = nullptr;
    TestSystem::withPlugin(Gpu::simulation() != nullptr ? "plugin-simulated" : "plugin-gpu", "allocateInPlugin",
                           [&](void* function) {
                               const auto allocate = reinterpret_cast<void* (*)(bool, std::size_t)>(function);
                               onDevice = allocate(true, 1234);
                               onCpu = allocate(false, 4321);
                           });
    EXPECT_EQ(Device().statistics().liveBytes, 1234U);
    EXPECT_EQ(CpuMemoryResource().statistics().liveBytes, 4321U);
    Device().deallocate(onDevice, 1234);
    CpuMemoryResource().deallocate(onCpu, 4321);
}

TEST_F(MachineFaults, Scenario19_ALesserDeviceGetsWhatWorksOnIt) {
    inFreshProcess([] {
        machine().virtualMemory = machine().concurrentManagedAccess = machine().hostRegister = false;
        useAllMemories();
        prefetch(TensorBuffer<int, CudaManagedMemoryResource>(10), 0);
        GrowingBuffer<int, Device>(mebi).resize(kibi);
        trimAll();
        EXPECT_EQ(machine().holdings(), Gpu::Simulation::Holdings());
    });
}

TEST_F(MachineFaults, Scenario20_AnotherToolkitsRuntimeIsRefused) {
    inFreshProcess([] {
        machine().driverVersion = machine().runtimeVersion += 1000;
        EXPECT_THAT([] { return CudaDeviceProps(0); },
                    ThrowsMessage<CudaError>(HasSubstr("build both with one toolkit")));
    });
    inFreshProcess([] {
        machine().driverVersion += 1000;
        EXPECT_EQ(CudaDeviceProps(0).getName(), "Simulated GPU 0");
    });
}

TEST_F(ProcessFaults, Scenario29_AKernelsFaultIsNamedAndDestructorsEnd) {
    inFreshProcess([] {
        const Stream stream;
        cudaStream_t raw = nullptr;
        EXPECT_CUDA(cudaStreamCreateWithFlags(&raw, 0));
        const Event event;
        const Bytes buffer(mebi, {}, stream);
        const TensorBuffer<int, CudaPinnedMemoryResource> pinned(mebi);
        void* block = Device().allocateAsync(mebi, raw);
        Gpu::fault(stream.get());
        const auto named = ThrowsMessage<CudaError>(
            AllOf(HasSubstr("CUDA_ERROR_LAUNCH_FAILED"), HasSubstr("an earlier kernel faulted")));
        EXPECT_THAT([&] { stream.synchronize(); }, named);
        Device().deallocateAsync(block, mebi, raw);
        EXPECT_THAT([&] { return Bytes(gibi, {}, stream); }, named);
        EXPECT_THAT([] { Device().trim(); }, named);
    });
}

} // namespace InCudaProcessFaults
