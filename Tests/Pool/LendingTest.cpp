// How memory moves between streams and threads.
#include <Support/Timelines.hpp>
#include <Tool/Replay.hpp>

#include <thread>

namespace InLendingTest {

/// Three streams take turns. Each makes and frees temporaries, and keeps one block until its next turn.
class TakingTurns : public testing::TestWithParam<unsigned> {
protected:
    /// Returns its driver calls. `idle()` says whether a stream has caught up when a turn begins.
    template <class Idle> std::uint64_t pass(Idle idle) {
        const std::uint64_t calls = pool.statistics().driverCalls;
        std::mt19937_64 random(GetParam());
        std::array<void*, 3> kept{};
        for (std::size_t turn = 0; turn < 60; ++turn) {
            Timeline& stream = *streams[turn % 3];
            std::ranges::for_each(streams, [&](const auto& each) { each->idle = idle(); });
            const auto allocate = [&] { return pool.allocate(64 * mebi + random() % (512 * mebi), 1, stream); };
            std::array<void*, 12> temporaries{};
            std::ranges::generate(temporaries, allocate);
            pool.deallocate(std::exchange(kept[turn % 3], allocate()), unknownSize, stream);
            std::ranges::for_each(temporaries, [&](void* block) { pool.deallocate(block, unknownSize, stream); });
        }
        for (std::size_t index = 0; index < kept.size(); ++index) {
            pool.deallocate(kept[index], unknownSize, *streams[index]);
        }
        return pool.statistics().driverCalls - calls;
    }

    std::array<std::shared_ptr<SwitchedTimeline>, 3> streams{std::make_shared<SwitchedTimeline>(),
                                                             std::make_shared<SwitchedTimeline>(),
                                                             std::make_shared<SwitchedTimeline>()};
    Pool pool{{"test memory"}, std::make_unique<DryRunSource>()};
};

TEST_P(TakingTurns, IdleStreamsShareTheirMemoryAndSettle) {
    const auto idle = [] { return true; };
    for (int warmUp = 0; warmUp < 5; ++warmUp) {
        pass(idle);
    }
    EXPECT_EQ(pass(idle), 0U);
    EXPECT_LT(pool.statistics().waste(), 0.02);
}

TEST_P(TakingTurns, StreamsThatAreOftenBusyHoldAboutWhatEachNeeds) {
    std::mt19937_64 luck(GetParam());
    for (int round = 0; round < 6; ++round) {
        pass([&] { return luck() % 2 == 0; });
    }
    EXPECT_LT(pool.statistics().waste(), 2.5); // Three at their peaks at once would be 2.
}

INSTANTIATE_TEST_SUITE_P(Seeded, TakingTurns, testing::Range(1U, 4U));

TEST(Lending, ASmallStreamDoesNotTieUpALargeOnesMemory) {
    Pool pool{{"test memory"}, std::make_unique<DryRunSource>()};
    const auto large = std::make_shared<SwitchedTimeline>();
    const auto small = std::make_shared<SwitchedTimeline>();
    pool.deallocate(pool.allocate(gibi, 1, *large), gibi, *large);
    void* block = pool.allocate(16 * mebi, 1, *small);
    small->idle = false;
    pool.deallocate(block, 16 * mebi, *small);
    pool.allocate(gibi, 1, *large);
    EXPECT_LE(pool.heldBytes(), gibi + 48 * mebi);
}

TEST(Lending, ThreadsThatHoldNothingDoNotLoosenThePool) {
    Pool pool{{"test memory"}, std::make_unique<DryRunSource>()};
    std::array<std::shared_ptr<HostTimeline>, 8> streams;
    std::vector<std::jthread> threads;
    for (auto& stream : streams) {
        stream = std::make_shared<HostTimeline>();
        threads.emplace_back([&] { pool.deallocate(pool.allocate(mebi, 1, *stream), mebi, *stream); });
    }
    threads.clear();
    pool.trim();
    for (int request = 0; request < 30; ++request) {
        pool.deallocate(pool.allocateExtensible(32 * mebi, gibi, pool.everything()), 32 * mebi, pool.everything());
    }
    EXPECT_LE(pool.statistics().peakHeldBytes, 128 * mebi);
}

TEST(CallsWithoutAStream, ThreadsThatNeverMeetShareOneLane) {
    Pool pool{{"test memory"}, std::make_unique<DryRunSource>()};
    for (int thread = 0; thread < 8; ++thread) {
        std::thread([&] {
            pool.deallocate(pool.allocate(64 * mebi, 1, pool.everything()), 64 * mebi, pool.everything());
        }).join();
    }
    EXPECT_EQ(pool.heldBytes(), 64 * mebi);
}

TEST(CallsWithoutAStream, ThreadsThatMeetMoveApartAndLeaveTheirLaneToTheNext) {
    Pool pool{{"test memory"}, std::make_unique<DryRunSource>()};
    const auto use = [&pool] {
        pool.deallocate(pool.allocate(8 * mebi, 1, pool.everything()), 8 * mebi, pool.everything());
    };
    const std::size_t oneLane = pool.metadataBytes();
    std::size_t twoLanes = 0;
    pool.setLimit(0);
    pool.setOutOfMemoryHandler([&](std::size_t /*bytes*/) { // This thread is now within the pool.
        pool.setLimit({});
        std::thread(use).join();
        twoLanes = pool.metadataBytes();
        for (int thread = 0; thread < 40; ++thread) {
            std::thread(use).join();
        }
        return true;
    });
    use();
    EXPECT_GT(twoLanes, oneLane + sizeof(Detail::Arena));
    EXPECT_LT(pool.metadataBytes(), twoLanes + 2 * sizeof(Detail::Arena));
    EXPECT_EQ(pool.heldBytes(), 8 * mebi);
    pool.trim();
    EXPECT_EQ(pool.heldBytes(), 0U);
}

} // namespace InLendingTest
