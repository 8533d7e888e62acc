// Running out of memory, and users' mistakes.
#include <Support/Cuda.hpp>

namespace InCudaMemoryFaults {

using ExhaustionFaults = GpuTest;
using MistakeFaults = GpuTest;
using CheckingFaults = NeedsGpu;
using DriverFaults = SimulationTest;
using Device = CudaDeviceMemoryResource;
using Bytes = StitchedBlock::Buffer;

TEST_F(ExhaustionFaults, Scenario21_AFullDeviceGivesTheFiguresAndThePoolGoesOn) {
    const Stream stream;
    std::vector<Bytes> all;
    try {
        for (;;) {
            all.emplace_back(5 * gibi, Device(), stream);
        }
    } catch (const OutOfMemory& error) {
        EXPECT_EQ(error.figures().requestedBytes, 5 * gibi);
        EXPECT_EQ(error.figures().liveBytes, all.size() * 5 * gibi);
        EXPECT_EQ(error.figures().heldBytes, all.size() * 5 * gibi);
        EXPECT_LT(error.figures().freeBytes.value_or(6 * gibi), 5 * gibi + 64 * mebi);
        EXPECT_THAT(error.what(),
                    testing::ContainsRegex("device 0: requested .*, live .*, held .*, free .*, limit none"));
    }
    EXPECT_CUDA(cudaGetLastError());
    EXPECT_NE(Bytes(mebi, {}, stream).data(), nullptr);
}

TEST_F(ExhaustionFaults, Scenario21_AHandlerMayFreeMore) {
    Device().setLimit(16 * mebi);
    std::vector<Bytes> cache(4);
    std::ranges::generate(cache, [] { return Bytes(4 * mebi); });
    Device().setOutOfMemoryHandler([&](std::size_t /*bytes*/) { return !cache.empty() && (cache.pop_back(), true); });
    const Bytes needed(8 * mebi, {}, Stream());
    EXPECT_EQ(cache.size(), 2U);
    EXPECT_THROW(Bytes(10 * mebi), OutOfMemory);
    EXPECT_TRUE(cache.empty());
}

TEST_F(ExhaustionFaults, Scenario22_WhatFitsIsFoundOnBusyStreamsAndInPieces) {
    const auto expectFit = [](const CudaResource& resource, std::size_t keptEvery) {
        constexpr std::size_t piece = 4 * mebi;
        resource.setLimit(16 * piece);
        const std::array<Stream, 4> streams{Stream(), Stream(), Stream(), Stream()};
        std::vector<void*> kept;
        std::array<void*, 16> blocks{};
        for (std::size_t i = 0; i < blocks.size(); ++i) {
            blocks[i] = resource.allocateAsync(piece, streams[i % 4]);
        }
        for (std::size_t i = 0; i < blocks.size(); ++i) {
            Gpu::write(blocks[i], piece, 1, streams[i % 4].get());
            i % keptEvery == 0 ? kept.push_back(blocks[i]) : resource.deallocateAsync(blocks[i], piece, streams[i % 4]);
        }
        const std::size_t rest = (blocks.size() - kept.size()) * piece;
        const Stream asking;
        void* large = resource.allocateAsync(rest, asking);
        Gpu::write(large, rest, 2, asking.get());
        asking.synchronize();
        EXPECT_CUDA(cudaDeviceSynchronize());
        Gpu::check(large, rest, 2, asking.get());
        resource.deallocateAsync(large, rest, asking);
        std::ranges::for_each(kept, [&](void* block) { resource.deallocate(block, piece); });
    };
    expectFit(Device(), 3);
    expectFit(CudaPinnedMemoryResource(), 3);
}

/// A call may fail; the tests' own calls to CUDA never do.
template <class Action> void attempt(const Action& action) {
    try {
        action();
    } catch (const std::exception& error) {
        EXPECT_THAT(error.what(), testing::AnyOf(HasSubstr("simulated error"), HasSubstr("out of"),
                                                 HasSubstr(std::bad_alloc().what())));
    }
}

constexpr StitchedBlock::Watch inEachPage{kibi, 2 * mebi};

void growStitchCaptureAndTrim() {
    const Stream stream;
    attempt([&] { StitchedBlock stitched(stream, inEachPage); });
    attempt([&] { GrowingBuffer<char, Device>(gibi, {}, stream).resize(9 * mebi); });
    attempt([&] { TensorBuffer<int, CudaPinnedMemoryResource> pinned(mebi, {}, Stream()); });
    attempt([&] { TensorBuffer<int, CudaManagedMemoryResource> managed(mebi); });
    attempt([&] { Bytes raw(40 * mebi, {}, cudaStreamPerThread); });
    const Graph graph(stream.get(), [&] { attempt([&] { StitchedBlock stitched(stream, inEachPage); }); });
    graph.launch(stream.get());
    attempt(trimAll);
}

void sleepAndShare() {
    const Stream stream;
    const Region<Device> region("swept");
    const TensorBuffer<char, Region<Device>> block(3 * mebi, region, stream);
    attempt([&] { region.sleep(); });
    region.wake();
    const Export shared(region, Access::readWrite, stream);
    const Import opened(shared.token(), Access::readWrite, stream);
    opened.signal(stream);
    shared.wait(stream);
}

/// Makes each driver call of the workload fail in turn.
void expectNoLeak(void (*workload)(), std::int64_t leastCalls) {
    Gpu::Simulation& machine = *Gpu::simulation();
    for (const int failure : {cudaErrorMemoryAllocation, cudaErrorUnknown}) {
        machine.failure = failure;
        std::int64_t call = 0;
        for (bool failed = true; failed && !testing::Test::HasFailure();) {
            machine.callsUntilFailure = ++call;
            attempt(workload);
            failed = machine.callsUntilFailure.exchange(0) <= 0;
            SCOPED_TRACE(testing::Message() << "after call " << call << " failed with " << failure);
            {
                const Stream stream;
                Gpu::write(StitchedBlock(stream, inEachPage).block.data(), kibi, 1, stream.get());
            }
            EXPECT_EQ(Gpu::wrongWords(), 0U);
            trimAll();
            EXPECT_EQ(machine.holdings(), Gpu::Simulation::Holdings());
            EXPECT_EQ(Device().statistics().heldBytes, 0U);
        }
        EXPECT_GT(call, leastCalls);
    }
}

TEST_F(DriverFaults, Scenario23_AFailureOfAnyDriverCallLeaksNothing) { expectNoLeak(growStitchCaptureAndTrim, 200); }
TEST_F(DriverFaults, Scenario23_NorDoesOneInSleepingOrSharing) { expectNoLeak(sleepAndShare, 50); }

template <class Allocator>
void expectLevelling(const Allocator& allocator, Pool& pool, std::size_t allocations, std::size_t largest) {
    std::mt19937_64 random(24);
    std::vector<std::pair<char*, std::size_t>> live(200);
    std::array<std::array<std::size_t, 3>, 2> highest{}; // In each half of the run.
    for (std::size_t step = 0; step < allocations; ++step) {
        auto& [block, bytes] = live[random() % live.size()];
        allocator.deallocate(block, bytes);
        block = allocator.allocate(bytes = randomSize(random, largest));
        if (step % 1000 == 0) {
            auto& half = highest[2 * step / allocations];
            std::ranges::transform(half, std::array{pool.heldBytes(), pool.statistics().mappings, pool.metadataBytes()},
                                   half.begin(), std::ranges::max);
        }
    }
    for (std::size_t figure = 0; figure < 3; ++figure) {
        EXPECT_LE(highest[1][figure], highest[0][figure] * 5 / 4) << "figure " << figure;
    }
    std::printf("%s: held %zu then %zu for a live peak of %zu; mappings %zu then %zu; metadata %zu then %zu\n",
                pool.name().c_str(), highest[0][0], highest[1][0], pool.statistics().peakLiveBytes, highest[0][1],
                highest[1][1], highest[0][2], highest[1][2]);
    std::ranges::for_each(live, [&](const auto& block) { allocator.deallocate(block.first, block.second); });
}

TEST_F(ExhaustionFaults, Scenario24_EverNewSizesLevelOff) {
    const Stream stream;
    expectLevelling(TensorAllocator<char, Device>(Device(), stream), Device().pool(), 1'800'000, 256 * mebi);
    expectLevelling(TensorAllocator<char, CudaManagedMemoryResource>(CudaManagedMemoryResource(), stream),
                    CudaManagedMemoryResource().pool(), 90'000, 16 * mebi);
}

TEST_F(DriverFaults, Scenario24_EverLargerSizesLeaveNoSegmentsBehind) {
    const Stream stream;
    for (std::size_t bytes = 2 * mebi; bytes <= 128 * mebi; bytes += 2 * mebi) {
        const TensorBuffer<char, CudaManagedMemoryResource> buffer(bytes, {}, stream);
    }
    EXPECT_LE(CudaManagedMemoryResource().statistics().peakHeldBytes, 512 * mebi);
}

TEST_F(ExhaustionFaults, Scenario24_EverNewStreamsLevelOff) {
    const auto churn = [] {
        for (int round = 0; round < 300; ++round) {
            static_cast<void>(Bytes(4 * mebi, {}, Stream()));
            const RawStream raw;
            Device().deallocateAsync(Device().allocateAsync(4 * mebi, raw), 4 * mebi, raw);
            EXPECT_CUDA(cudaDeviceSynchronize());
        }
        return Device().pool().metadataBytes();
    };
    const std::size_t first = churn();
    EXPECT_LE(churn(), first * 5 / 4);
    EXPECT_LE(Device().statistics().peakHeldBytes, 64 * mebi);
}

TEST_F(ExhaustionFaults, Scenario25_PinningTakesAboutWhatWasAsked) {
    const std::size_t bytes =
        (Gpu::simulation() != nullptr ? 1 : 8) * gibi + gibi / 10; // The simulation pins real memory too.
    const TensorBuffer<char, CudaPinnedMemoryResource> pinned(bytes);
    EXPECT_LT(CudaPinnedMemoryResource().statistics().heldBytes, bytes + 2 * mebi);
}

TEST_F(MistakeFaults, Scenario26_LargeAlignmentsAndLargeBlocksAreGiven) {
    const Stream stream;
    StitchedBlock stitched(stream);
    stitched.block = {};
    const Bytes offset(mebi + 300, {}, stream);
    for (const auto& [bytes, alignment] :
         {std::pair{mebi, 4 * kibi}, {20 * mebi, 2 * mebi}, {4 * gibi + 8, 2 * mebi}}) {
        auto* block = static_cast<char*>(Device().allocateAsync(bytes, stream, alignment));
        EXPECT_EQ(Detail::toAddress(block) % alignment, 0U);
        Gpu::write(block + bytes - mebi, mebi, 1, stream.get());
        Gpu::check(block + bytes - mebi, mebi, 1, stream.get());
        Device().deallocateAsync(block, bytes, stream);
    }
}

TEST_F(MistakeFaults, Scenario27_WrongFreesAreReportedAndChangeNothing) {
    const Stream stream;
    const Device resource;
    Bytes kept(kibi, {}, stream);
    void* freed = resource.allocateAsync(kibi, stream);
    resource.deallocateAsync(freed, kibi, stream);
    const auto before = resource.statistics().invalidFrees;
    int foreign = 0;
    testing::internal::CaptureStderr();
    resource.deallocateAsync(freed, kibi, stream);
    resource.deallocate(&foreign, kibi);
    resource.deallocateAsync(kept.data() + 256, kibi, stream);
    resource.deallocateAsync(kept.data(), 2 * kibi, stream);
    CpuMemoryResource().deallocate(kept.data(), kibi);
    EXPECT_THAT(testing::internal::GetCapturedStderr(),
                AllOf(HasSubstr("freed before"), HasSubstr("1024 bytes, not 2048"), HasSubstr("in CPU memory")));
    EXPECT_EQ(resource.statistics().invalidFrees, before + 4);
    EXPECT_EQ(resource.statistics().liveBytes, kibi);
    const Bytes first(kibi, {}, stream);
    EXPECT_NE(first.data(), Bytes(kibi, {}, stream).data());
}

TEST_F(CheckingFaults, Scenario28_EachBlockIsAnAllocationOfItsOwnAndLeaksAreListed) {
    const ScopedVariable checking("MILA_COMPUTE_CHECK", "1");
    inFreshProcess(
        [] {
            static const Bytes freedAtExit(10);
            const Stream stream;
            for (int round = 0; round < 10; ++round) {
                static_cast<void>(Bytes(1000, {}, stream));
                stream.synchronize();
            }
            Device().trim();
            static_cast<void>(Device().allocateAsync(777, stream));
            EXPECT_EQ(Device().statistics().heldBytes, 787U);
        },
        // On Windows, GoogleTest's patterns have no sets of characters.
        Detail::System::isWindows ? "^MilaCompute: leaked 777 bytes at \\w+ in device memory on device 0\n$"
                                  : "^MilaCompute: leaked 777 bytes at 0x[0-9a-f]+ in device memory on device 0\n$");
}

// The bundle runs this under compute-sanitizer, which must report it.
TEST_F(CheckingFaults, DISABLED_OverrunsABlock) {
    Bytes block(1000);
    Gpu::write(block.data(), 1008, 1, nullptr);
    EXPECT_NE(cudaDeviceSynchronize(), cudaSuccess);
}

} // namespace InCudaMemoryFaults
