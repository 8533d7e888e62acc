// Regions of device memory, and their sleep.
#include <Support/Graphs.hpp>
#include <Support/ScarceMemory.hpp>
#include <Tool/Replay.hpp>

namespace InCudaSleepFaults {

using SleepFaults = GpuTest;
using SimulatedSleepFaults = SimulationTest;
using FreshSleepFaults = NeedsGpu;
using Device = CudaDeviceMemoryResource;
using Part = Region<Device>;
using Bytes = TensorBuffer<std::byte, Part>;

/// Blocks of many sizes with holes between them, one of them stitched, each with a pattern.
class Patterned {
public:
    Patterned(const Part& region, const Stream& stream, std::size_t small) : stream_(stream.get()) {
        std::vector<Bytes> holes;
        for (std::size_t index = 0; index < 2 + small; ++index) {
            const std::size_t bytes = index < 2 ? 2 * mebi : 8 * (1 + index * 7919 % 9000);
            blocks.emplace_back(bytes, region, stream);
            holes.emplace_back(bytes, region, stream);
        }
        holes.clear();
        EXPECT_GT(region.pool().piecesOf(blocks.emplace_back(4 * mebi, region, stream).data()).size(), 1U);
        for (Bytes& block : blocks) {
            Gpu::write(block.data(), block.size(), block.size(), stream_);
        }
    }

    void check() const {
        for (const Bytes& block : blocks) {
            Gpu::check(block.data(), block.size(), block.size(), stream_);
        }
        EXPECT_EQ(Gpu::wrongWords(), 0U);
    }

    std::vector<Bytes> blocks;

private:
    cudaStream_t stream_;
};

TEST_F(SleepFaults, EveryByteComesBackAndTheCardIsFreeMeanwhile) {
    const Stream stream;
    const Part region("weights");
    for (const HostCopy copy : {HostCopy::release, HostCopy::keep, HostCopy::release}) {
        const std::size_t before = freeOnCard();
        const Patterned data(region, stream, 3000);
        region.sleep();
        EXPECT_EQ(Device().statistics().heldBytes, 0U);
        EXPECT_GE(freeOnCard() + 4 * mebi, before); // The driver makes page tables for the staging ring.
        EXPECT_LE(region.statistics().savedBytes, region.statistics().liveBytes * 51 / 50 + 2 * mebi);
        EXPECT_THAT([&] { return region.allocateAsync(8, stream); },
                    ThrowsMessage<std::logic_error>(HasSubstr("asleep")));
        region.wake(copy);
        data.check();
    }
}

TEST_F(SleepFaults, ItWaitsForQueuedWork) {
    const Stream stream;
    const Part region("busy");
    Bytes block(mebi, region, stream);
    Gpu::write(block.data(), mebi, 1, stream.get());
    stream.synchronize();
    Gpu::Gate gate(stream.get());
    Gpu::write(block.data(), mebi, 2, stream.get());
    const std::jthread opener([&] { std::this_thread::sleep_for(std::chrono::milliseconds(50)), gate.open(); });
    region.sleep();
    region.wake();
    Gpu::check(block.data(), mebi, 2, stream.get());
}

TEST_F(SleepFaults, WhatIsFreedMeanwhileIsNotWoken) {
    const Stream stream;
    const Part region("shrinking");
    Patterned data(region, stream, 10);
    Bytes dropped(200 * mebi, region, stream);
    region.sleep();
    EXPECT_THROW(copy(data.blocks.back(), TensorBuffer<std::byte, CpuMemoryResource>(4 * mebi), stream),
                 std::logic_error);
    dropped = Bytes(0, region);
    data.blocks.pop_back();
    region.wake();
    EXPECT_LT(region.statistics().heldBytes, 40 * mebi);
    data.check();
}

TEST_F(SleepFaults, GraphsReplayAfterTheWholePoolHasSlept) {
    const Stream stream;
    const Part region("model");
    const Patterned data(region, stream, 10);
    const Graph graph(stream.get(), [&] {
        useBlock(Device(), stream, stream.get());
        useBlock(region, stream, stream.get());
        Gpu::check(data.blocks.back().data(), 4 * mebi, 4 * mebi, stream.get());
    });
    graph.launch(stream.get());
    for (int round = 0; round < 2; ++round) {
        Device().sleep();
        EXPECT_EQ(Device().statistics().heldBytes, 0U);
        EXPECT_TRUE(region.asleep());
        Device().wake();
        expectOwnMemory(graph, region, stream);
    }
    data.check();
}

TEST_F(SleepFaults, ACapturingThreadIsRefused) {
    const Stream stream;
    const Part region("captured");
    const Graph graph(stream.get(), [&] {
        useBlock(region, stream, stream.get());
        EXPECT_THAT([&] { region.sleep(); }, ThrowsMessage<std::logic_error>(HasSubstr("capture")));
    });
    expectOwnMemory(graph, region, stream);
}

TEST_F(SleepFaults, WakingOnAFullCardThrowsAndLosesNothing) {
    const Stream stream;
    const Part region("crowded");
    const Patterned data(region, stream, 100);
    const Bytes large(gibi / 4, region, stream);
    region.sleep();
    void* others = nullptr;
    ASSERT_EQ(cudaMalloc(&others, freeOnCard() - 128 * mebi), cudaSuccess);
    EXPECT_THROW(region.wake(), OutOfMemory);
    EXPECT_TRUE(region.asleep());
    EXPECT_EQ(region.statistics().heldBytes, 0U);
    EXPECT_CUDA(cudaFree(others));
    region.wake();
    data.check();
}

TEST_F(SleepFaults, ARegionOfSegmentsIsPlainMemoryThatCannotSleep) {
    const Part region("plain", Device(), Backing::segments);
    Bytes block(mebi, region);
    if (Gpu::simulation() == nullptr) {
        CUipcMemHandle handle;
        EXPECT_EQ(unlinked<decltype(cuIpcGetMemHandle)>("cuIpcGetMemHandle")(&handle, Detail::toAddress(block.data())),
                  CUDA_SUCCESS);
    }
    EXPECT_THAT([&] { region.sleep(); }, ThrowsMessage<std::logic_error>(HasSubstr("plain segments")));
    EXPECT_THAT([&] { return Export(region, Access::readOnly); },
                ThrowsMessage<std::logic_error>(HasSubstr("cannot be exported")));
    EXPECT_EQ(Device().statistics().liveBytes, mebi);
}

TEST_F(SleepFaults, AReplayOnTheGpuFollowsRegionsAndSleep) {
    const auto trace =
        Mila::Tool::parseTrace("mila-trace 3\nr 1 0 pages \"a\"\na 8388608 0 0 0 1\nz 0 1\na 6291456 0 0 0\nf 0 0\n");
    EXPECT_EQ(Mila::Tool::replay(trace, {.dryRun = false, .passes = 1, .limit = {}}).statistics.peakHeldBytes,
              8 * mebi);
}

TEST_F(FreshSleepFaults, AResetWakesWhatSleepsAndItsBlocksCanBeFreed) {
    inFreshProcess([] {
        const Part region("lost");
        Bytes block(mebi, region);
        region.sleep();
        EXPECT_CUDA(cudaSetDevice(0)); // Or the runtime has no context to reset.
        EXPECT_CUDA(cudaDeviceReset());
        EXPECT_FALSE(region.asleep());
        EXPECT_EQ(region.statistics().savedBytes, 0U);
        block = Bytes(mebi, region);
        EXPECT_EQ(Device().statistics().liveBytes, mebi);
    });
}

TEST_F(SimulatedSleepFaults, PeersReachRegionsThatComeLaterAndAfterWaking) {
    inFreshProcess([] {
        const Part early("early");
        const Bytes first(mebi, early);
        Device().enablePeerAccess(1);
        const Bytes second(mebi, Part("late"));
        const Bytes third(mebi, Part("plain", Device(), Backing::segments));
        Device().sleep();
        Device().wake();
        for (const Bytes* block : {&first, &second, &third}) {
            EXPECT_TRUE(machine().reachable(block->data(), 1));
        }
    });
}

/// Makes each step of a sleep and of a wake fail in turn. `failAt(step, action)` says whether the step was reached.
template <class FailAt> void expectNoByteLost(const FailAt& failAt, int leastSteps) {
    const Stream stream;
    const Part region("fragile");
    const Patterned data(region, stream, 10);
    const TensorBuffer<std::byte, Device> inParent(mebi, {}, stream);
    for (const bool sleeping : {true, false}) {
        int step = 0;
        for (bool reached = true; reached && !testing::Test::HasFailure();) {
            sleeping ? void() : Device().sleep();
            bool threw = false;
            reached = failAt(++step, [&] {
                try {
                    sleeping ? Device().sleep() : Device().wake();
                } catch (const std::exception&) {
                    threw = true;
                }
            });
            SCOPED_TRACE(testing::Message() << (sleeping ? "sleep" : "wake") << ", step " << step);
            EXPECT_EQ(Device().asleep(), sleeping != threw);
            EXPECT_EQ(region.asleep(), sleeping != threw);
            EXPECT_EQ(Device().statistics().heldBytes == 0, sleeping != threw);
            Device().wake();
            data.check();
            EXPECT_NO_THROW(Device().pool().validate());
        }
        EXPECT_GT(step, leastSteps);
    }
}

TEST_F(SimulatedSleepFaults, AFailureOfAnyDriverCallLosesNoByte) {
    for (const int failure : {cudaErrorMemoryAllocation, cudaErrorUnknown}) {
        machine().failure = failure;
        expectNoByteLost(
            [](int step, const auto& action) {
                machine().callsUntilFailure = step;
                action();
                return machine().callsUntilFailure.exchange(0) <= 0;
            },
            30);
    }
    trimAll();
    EXPECT_EQ(machine().holdings(), Gpu::Simulation::Holdings());
}

TEST_F(SimulatedSleepFaults, AFailureOfAnyHostAllocationLosesNoByte) {
    expectNoByteLost(
        [](int step, const auto& action) {
            const ScarceMemory scarce(step, false);
            action();
            return ScarceMemory::struck();
        },
        20);
}

} // namespace InCudaSleepFaults
