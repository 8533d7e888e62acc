#include <Support/Basics.hpp>
#include <Tool/Replay.hpp>

#include <thread>

namespace InPoolTest {

TEST(Pool, StitchesFreePagesInsteadOfGrowing) {
    Mila::Tool::DryRun run(1);
    std::vector<void*> blocks(8);
    std::ranges::generate(blocks, [&] { return run.allocate(64 * mebi, 0); });
    for (std::size_t i = 0; i < blocks.size(); i += 2) {
        run.deallocate(blocks[i], 64 * mebi, 0);
    }
    void* stitched = run.allocate(256 * mebi, 0);
    EXPECT_EQ(run.pool().heldBytes(), 512 * mebi);

    const auto calls = run.pool().statistics().driverCalls;
    run.deallocate(stitched, 256 * mebi, 0);
    EXPECT_EQ(run.allocate(200 * mebi, 0), stitched);
    EXPECT_EQ(run.pool().statistics().driverCalls, calls);
}

TEST(Pool, KeepsOnlySoManyStitches) {
    Mila::Tool::DryRun run(1);
    std::mt19937_64 random(1);
    std::vector<void*> blocks(128);
    std::ranges::generate(blocks, [&] { return run.allocate(16 * mebi, 0); });
    const auto mappingsAfter = [&](int rounds) {
        constexpr std::size_t pieces = 8;
        for (; rounds > 0; --rounds) {
            std::ranges::shuffle(blocks, random);
            std::for_each_n(blocks.begin(), pieces, [&](void* block) { run.deallocate(block, 16 * mebi, 0); });
            run.deallocate(run.allocate(pieces * 16 * mebi, 0), pieces * 16 * mebi, 0);
            std::generate_n(blocks.begin(), pieces, [&] { return run.allocate(16 * mebi, 0); });
        }
        return run.pool().statistics().mappings;
    };
    run.pool().setLimit(run.pool().heldBytes()); // Or it would grow until a hole fits.
    const std::size_t early = mappingsAfter(1000);
    EXPECT_GT(early, 1000U);
    EXPECT_LT(mappingsAfter(2000), early + early / 8);
}

TEST(Pool, HoldsOnePageForOneSmallBlock) {
    Mila::Tool::DryRun run(1);
    run.allocate(400, 0);
    EXPECT_EQ(run.pool().heldBytes(), 2 * mebi);
}

TEST(Pool, ReturnsInPartsWhatOneHugeBlockLeft) {
    Mila::Tool::DryRun run(1);
    run.deallocate(run.allocate(130 * gibi, 0), unknownSize, 0);
    std::vector<void*> blocks(960);
    std::ranges::generate(blocks, [&] { return run.allocate(128 * mebi, 0); });
    for (std::size_t i = 0; i < blocks.size(); i += 2) {
        run.deallocate(blocks[i], unknownSize, 0);
    }
    run.pool().trim();
    EXPECT_EQ(run.pool().heldBytes(), 60 * gibi);
}

TEST(Pool, ATrimReturnsTheRecords) {
    Mila::Tool::DryRun run(1);
    const std::size_t atFirst = run.pool().metadataBytes();
    std::vector<void*> blocks(100'000);
    std::ranges::generate(blocks, [&] { return run.allocate(kibi, 0); });
    EXPECT_GT(run.pool().metadataBytes(), 10 * mebi);
    std::ranges::for_each(blocks, [&](void* block) { run.deallocate(block, kibi, 0); });
    run.pool().trim();
    EXPECT_LT(run.pool().metadataBytes(), atFirst + 64 * kibi);
}

TEST(Pool, EveryPoolOfATimelineHasTheFastPath) {
    std::deque<Pool> pools;
    while (pools.size() <= 2 * Detail::LaneSlots::count) {
        pools.emplace_back(Pool::Settings{"test memory"}, std::make_unique<DryRunSource>());
    }
    const auto timeline = std::make_shared<HostTimeline>();
    for (std::size_t index = 0; index < pools.size(); index += Detail::LaneSlots::count) {
        pools[index].deallocate(pools[index].allocate(mebi, 1, *timeline), mebi, *timeline);
    }
    for (std::size_t index = 0; index < pools.size(); index += Detail::LaneSlots::count) {
        EXPECT_NE(pools[index].tryAllocate(mebi, 1, *timeline), nullptr);
    }
}

TEST(BiasedLock, ExcludesOtherThreadsWhileItIsBiased) {
    Detail::BiasedLock lock;
    long count = 0;
    const auto add = [&](int times, std::chrono::microseconds pause) {
        for (int i = 0; i < times; ++i, std::this_thread::sleep_for(pause)) {
            const Detail::BiasedLock::Guard guard(lock);
            ++count;
        }
    };
    {
        const std::jthread usual(add, 2'000'000, std::chrono::microseconds(0));
        const std::jthread visitor(add, 300, std::chrono::microseconds(20));
    }
    EXPECT_EQ(count, 2'000'300);
}

} // namespace InPoolTest
