// What the pool holds and asks of the driver while its streams are busy.
#include <Support/Basics.hpp>
#include <Support/VirtualDevice.hpp>
#include <Tool/Replay.hpp>

namespace InBusyStreamsTest {

/// One kernel on eight temporaries.
void step(VirtualDevice& device, std::size_t stream, std::size_t depth) {
    std::array<void*, 8> blocks{};
    for (std::size_t i = 0; i < blocks.size(); ++i) {
        blocks[i] = device.allocate((100 + i % 3 * 7) * mebi, stream);
    }
    device.run(stream, 2000, depth);
    std::ranges::for_each(blocks, [&](void* block) { device.free(block, stream); });
}

/// Blocks of random sizes are replaced on random streams.
void churn(VirtualDevice& device, std::size_t pairs, const std::function<void()>& afterAFifth = [] {}) {
    std::mt19937_64 random(1);
    std::vector<std::pair<void*, std::size_t>> live(300);
    for (std::size_t pair = 0; pair < pairs; ++pair) {
        auto& [block, stream] = live[random() % live.size()];
        device.free(block, stream);
        stream = random() % device.streams.size();
        block = device.allocate(randomSize(random, 128 * mebi), stream);
        if (pair == pairs / 5) {
            afterAFifth();
        }
        if (pair % 8 == 0) {
            device.run(stream, 100, 64);
        }
    }
}

/// Batches of random sizes pass along three streams, and each frees the last one's output.
void pipeline(VirtualDevice& device, int batches) {
    std::mt19937_64 random(1);
    for (; batches > 0; --batches) {
        const std::size_t bytes = 16 * mebi + random() % (200 * mebi);
        void* batch = device.allocate(bytes, 0);
        device.streams[0]->run(200);
        for (std::size_t stage = 1; stage < 3; ++stage) {
            device.streams[stage]->follow(*device.streams[stage - 1]);
            void* output = device.allocate(bytes, stage);
            device.streams[stage]->run(300);
            device.free(std::exchange(batch, output), stage);
        }
        device.free(batch, 2);
        device.run(2, 0, 32);
    }
}

class BusyStreams : public testing::TestWithParam<std::size_t> {
protected:
    std::size_t count = GetParam();
    VirtualDevice device{count};
};

TEST_P(BusyStreams, ARepeatingStepNeedsNoDriverCallOnceWarm) {
    std::uint64_t calls = 0;
    for (std::size_t turn = 0; turn < 200 * count; ++turn) {
        calls = turn == 40 * count ? device.driverCalls() : calls;
        step(device, turn % count, count);
    }
    EXPECT_EQ(device.driverCalls(), calls);
    EXPECT_LE(device.pool.heldBytes(), (count + 2) * device.pool.statistics().peakLiveBytes);
    EXPECT_EQ(device.addedWaits + device.hostPauses, 0U);
}

TEST_P(BusyStreams, AChainHoldsTheMemoryOfOneStep) {
    for (std::size_t turn = 0; turn < 20 * count; ++turn) {
        device.streams[turn % count]->follow(*device.streams[(turn + count - 1) % count]);
        step(device, turn % count, 1000);
    }
    EXPECT_LT(device.pool.statistics().waste(), 0.01);
    EXPECT_EQ(device.addedWaits + device.hostPauses, 0U);
}

TEST_P(BusyStreams, RandomSizesSeldomLeaveTheFastPath) {
    constexpr std::size_t pairs = 100'000;
    std::size_t whileCold = 0;
    churn(device, pairs / 4 * 5, [&] { whileCold = device.slowCalls; });
    EXPECT_LT(device.slowCalls - whileCold, pairs / 100);
    EXPECT_LT(device.pool.statistics().waste(), 1);
    EXPECT_EQ(device.addedWaits + device.hostPauses, 0U);
}

TEST_P(BusyStreams, AtTheLimitStreamsWaitAndTheHostDoesNot) {
    device.pool.setLimit(gibi);
    for (std::size_t turn = 0; turn < 20 * count; ++turn) {
        step(device, turn % count, 1000);
    }
    const std::uint64_t calls = device.driverCalls();
    for (std::size_t turn = 0; turn < 20 * count; ++turn) {
        step(device, turn % count, 1000);
    }
    EXPECT_GT(device.addedWaits, 0U);
    EXPECT_EQ(device.hostPauses, 0U);
    EXPECT_EQ(device.driverCalls(), calls);
}

INSTANTIATE_TEST_SUITE_P(Counts, BusyStreams, testing::Values(2, 5, 16));

TEST(IdleStreams, GetTheLayoutOfADryRun) {
    VirtualDevice device(4);
    Mila::Tool::DryRun dry(4);
    std::mt19937_64 random(1);
    std::vector<std::tuple<void*, void*, std::size_t>> live(60);
    for (std::size_t pair = 0; pair < 3000; ++pair) {
        auto& [real, dryBlock, stream] = live[random() % live.size()];
        device.free(real, stream);
        dry.deallocate(dryBlock, unknownSize, stream);
        const std::size_t bytes = mebi + random() % (200 * mebi);
        stream = pair / 20 % 4;
        real = device.allocate(bytes, stream);
        dryBlock = dry.allocate(bytes, stream);
    }
    EXPECT_EQ(device.pool.heldBytes(), dry.pool().heldBytes());
}

TEST(Order, ReachesThroughAStreamThatNeverAllocates) {
    VirtualDevice device(3);
    step(device, 0, 1000);
    device.streams[1]->follow(*device.streams[0]);
    device.streams[2]->follow(*device.streams[1]);
    step(device, 2, 1000);
    EXPECT_LT(device.pool.statistics().waste(), 0.01);
}

TEST(Order, SaysNothingOfWhatIsFreedAfterTheEvent) {
    VirtualDevice device(2);
    void* block = device.allocate(gibi, 0);
    device.streams[1]->follow(*device.streams[0]);
    device.run(0, 1e9, 1000);
    device.free(block, 0);
    device.allocate(gibi, 1);
    EXPECT_EQ(device.pool.heldBytes(), 2 * gibi);
}

TEST(PastStreams, LeaveNoLanesAndNoHolesBetweenTheirBlocks) {
    VirtualDevice device(1);
    std::mt19937_64 random(1);
    constexpr std::size_t requests = 20'000;
    for (std::size_t request = 0; request < requests; ++request) {
        device.streams[0]->destroy();
        device.streams[0] = std::make_shared<VirtualDevice::Stream>(device);
        void* temporary = device.allocate(mebi + random() % (16 * mebi), 0);
        device.allocate(4 * kibi, 0);
        device.run(0, 20, 4);
        device.free(temporary, 0);
    }
    EXPECT_LT(device.pool.heldBytes(), requests * 4 * kibi + 128 * mebi);
    EXPECT_LT(device.pool.metadataBytes(), requests * 256 + mebi);
    EXPECT_LT(device.polls, 3 * requests);
}

TEST(PastStreams, WhoseWorkNeverEndsHideNoOthers) {
    VirtualDevice device(41);
    for (std::size_t stream = 1; stream <= 40; ++stream) {
        void* block = device.allocate(kibi, stream);
        device.run(stream, 1e12, 1000);
        device.free(block, stream);
    }
    for (int request = 0; request < 500; ++request) {
        device.streams[0]->destroy();
        device.streams[0] = std::make_shared<VirtualDevice::Stream>(device);
        device.free(device.allocate(8 * mebi, 0), 0);
    }
    EXPECT_LE(device.pool.heldBytes(), 32 * mebi);
}

TEST(PastStreams, LeaveNoDeferredSmallBlocksBehind) {
    VirtualDevice device(3);
    for (int request = 0; request < 500; ++request) {
        device.streams[0]->destroy();
        device.streams[0] = std::make_shared<VirtualDevice::Stream>(device);
        void* block = device.allocate(mebi, 0);
        device.pool.recordUse(block, *device.streams[1]);
        device.free(block, 2);
    }
    EXPECT_LE(device.pool.heldBytes(), 8 * mebi);
}

TEST(IdleStreams, GiveBackWhatEachHasKeptForSmallBlocks) {
    VirtualDevice device(500);
    for (std::size_t stream = 0; stream < device.streams.size(); ++stream) {
        std::array<void*, 30> blocks{};
        std::ranges::generate(blocks, [&] { return device.allocate(200 * kibi, stream); });
        std::ranges::for_each(blocks, [&](void* block) { device.free(block, stream); });
    }
    EXPECT_LE(device.pool.heldBytes(), 48 * mebi);
}

TEST(IdleStreams, HoldLittleBesideALargePool) {
    VirtualDevice device(257);
    for (int block = 0; block < 240; ++block) {
        device.allocate(256 * mebi, 256);
    }
    for (std::size_t stream = 0; stream < 256; ++stream) {
        device.allocate(256, stream);
    }
    EXPECT_EQ(device.pool.heldBytes(), 60 * gibi + 2 * mebi);
}

TEST(DryRun, GivesTheFootprintOfARecordedBusyProgram) {
    const auto expectPredicted = [](std::size_t streams, const std::function<void(VirtualDevice&)>& program) {
        const TemporaryFile file;
        VirtualDevice device(streams);
        startRecording(file.path, "test memory");
        program(device);
        stopRecording();
        const auto trace = Mila::Tool::readTrace(file.path);
        const auto real = device.pool.statistics();
        EXPECT_TRUE(trace.busy());
        EXPECT_GT(real.waste(), 0.2);
        EXPECT_NEAR(Mila::Tool::replay(trace, {.passes = 1, .limit = {}}).statistics.waste(), real.waste(),
                    0.01 * (1 + real.waste()));
        EXPECT_FALSE(Mila::Tool::replay(trace, {.passes = 2, .limit = real.peakLiveBytes / 4 * 5}).refusal);
    };
    expectPredicted(6, [](VirtualDevice& device) { churn(device, 20'000); });
    expectPredicted(3, [](VirtualDevice& device) { pipeline(device, 300); });
}

} // namespace InBusyStreamsTest
