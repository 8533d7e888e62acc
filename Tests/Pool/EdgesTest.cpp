// Sources and timelines at the edge of what a pool expects.
#include <Support/Basics.hpp>
#include <Support/Timelines.hpp>

namespace InEdgesTest {

/// Addresses alone. It ends a call that keeps reserving.
class CountingSource final : public PageSource {
public:
    explicit CountingSource(std::size_t granularity) : PageSource({Layout::stitchedRange, granularity, 64 * gibi}) {}

    Address reserve(std::size_t bytes) override {
        ++open;
        return ++inCall < 1000 ? std::exchange(next_, Detail::roundUp(next_ + bytes, 2 * mebi))
                               : throw std::logic_error("the call does not end");
    }

    void unreserve(Address /*address*/, std::size_t /*bytes*/) noexcept override { --open; }

    int open = 0;
    int inCall = 0;

private:
    Address next_ = Address{1} << 50;
};

TEST(PoolEdges, EveryCallEndsWhateverThePageSize) {
    for (const std::size_t granularity : {4 * kibi, 64 * kibi, 512 * kibi, 32 * mebi}) {
        auto* source = new CountingSource(granularity);
        Pool pool({"test memory"}, std::unique_ptr<PageSource>(source));
        const auto timeline = std::make_shared<HostTimeline>();
        std::mt19937_64 random(granularity);
        std::vector<void*> live(800);
        for (int step = 0; step < 20'000; ++step, source->inCall = 0) {
            void*& block = live[random() % live.size()];
            pool.deallocate(block, unknownSize, *timeline);
            ASSERT_NO_THROW(block = pool.allocate(randomSize(random, 16 * mebi), 1, *timeline)) << granularity;
        }
    }
}

TEST(PoolEdges, AnExtensibleBlockLeavesNoReservationBehind) {
    auto* source = new CountingSource(2 * mebi);
    Pool pool({"test memory"}, std::unique_ptr<PageSource>(source));
    const auto timeline = std::make_shared<HostTimeline>();
    for (const std::size_t capacity : {std::size_t{0}, 4 * mebi, 8 * mebi, gibi}) {
        pool.deallocate(pool.allocateExtensible(8 * mebi, capacity, *timeline), unknownSize, *timeline);
        pool.trim();
        EXPECT_EQ(source->open, 0);
    }
}

TEST(PoolEdges, ALaneDoesNotChangeHandsDuringACall) {
    const auto closing = std::make_shared<SwitchedTimeline>();
    const auto heir = std::make_shared<SwitchedTimeline>();
    const auto asked = std::make_shared<SwitchedTimeline>();
    Pool pool({"test memory"}, std::make_unique<DryRunSource>());
    void* deferred = pool.allocate(8 * mebi, 1, *closing);
    pool.deallocate(pool.allocate(8 * mebi, 1, *closing), 8 * mebi, *closing);
    asked->idle = false;
    pool.deallocate(deferred, 8 * mebi, *asked);
    void* busy = nullptr;
    asked->onQuery = [&] { // As another thread would, in the middle of the call below.
        closing->close();
        busy = pool.allocate(8 * mebi, 1, *heir);
        heir->idle = false;
        pool.deallocate(busy, 8 * mebi, *heir);
    };
    void* block = pool.allocate(8 * mebi, 1, *closing);
    EXPECT_THAT(busy, AllOf(testing::NotNull(), testing::Ne(block)));
}

} // namespace InEdgesTest
