// Properties of the pool's logic, on a source that tracks which physical byte each address is.
#include <Support/Basics.hpp>
#include <Tool/Replay.hpp>

#include <map>
#include <thread>

namespace {

using Layout = PageSource::Layout;
using Detail::Span;

class TrackingSource final : public PageSource {
public:
    explicit TrackingSource(Layout layout) : PageSource({layout, layout == Layout::exact ? 1 : 2 * mebi, 64 * gibi}) {}

    Address reserve(std::size_t bytes) override {
        ++objects;
        return std::exchange(
            next_, Detail::roundUp(next_ + bytes, 2 * mebi)); // Side by side, to tempt the pool into merging them.
    }

    Handle create(std::size_t bytes) override { return shape().layout <= Layout::segments ? 0 : reserve(bytes); }
    void destroy(Handle page) noexcept override { objects -= page != 0 ? 1 : 0; }
    void unreserve(Address /*address*/, std::size_t /*bytes*/) noexcept override { --objects; }
    void map(Address address, std::size_t bytes, Handle page) override {
        EXPECT_TRUE(mapped_.emplace(address, Span{page != 0 ? page : address, bytes}).second);
    }
    void unmap(Address address, std::size_t /*bytes*/) noexcept override { EXPECT_EQ(mapped_.erase(address), 1U); }

    /// Throws where a part is not mapped.
    [[nodiscard]] std::vector<Span> physical(Span block) const {
        std::vector<Span> spans;
        for (Address at = block.address; at < block.end(); at += spans.back().size) {
            const auto& [start, page] = *std::prev(mapped_.upper_bound(at));
            if (at >= start + page.size) {
                throw std::logic_error("a live block is not mapped");
            }
            spans.push_back({page.address + (at - start), std::min(block.end(), start + page.size) - at});
        }
        return spans;
    }

    int objects = 0;

private:
    Address next_ = Address{1} << 50;
    std::map<Address, Span> mapped_{{0, {}}};
};

class PoolProperties : public testing::TestWithParam<std::tuple<Layout, int>> {
protected:
    void expectDisjoint() const {
        std::vector<Span> all;
        for (const Span block : live) {
            std::ranges::copy(source->physical(block), std::back_inserter(all));
        }
        std::ranges::sort(all, {}, &Span::address);
        EXPECT_EQ(std::ranges::adjacent_find(all, [](Span a, Span b) { return a.end() > b.address; }), all.end());
    }

    void allocate(Timeline& timeline) {
        const std::size_t bytes = randomSize(random, 256 * mebi);
        const std::size_t alignment = random() % 8 == 0 ? std::size_t{1} << (random() % 23) : 1;
        void* pointer = pool.tryAllocate(bytes, alignment, timeline);
        live.push_back(
            {Detail::toAddress(pointer != nullptr ? pointer : pool.allocate(bytes, alignment, timeline)), bytes});
        EXPECT_EQ(live.back().address % std::max<std::size_t>(alignment, 256), 0U);
        liveBytes += bytes;
    }

    void free(std::size_t index, Timeline& timeline) {
        std::swap(live[index], live.back());
        if (void* pointer = Detail::toPointer(live.back().address);
            !pool.tryDeallocate(pointer, live.back().size, timeline)) {
            pool.deallocate(pointer, live.back().size, timeline);
        }
        liveBytes -= live.back().size;
        live.pop_back();
    }

    std::mt19937_64 random{static_cast<unsigned>(std::get<1>(GetParam()))};
    TrackingSource* source = new TrackingSource(std::get<0>(GetParam()));
    Pool pool{{"test memory"}, std::unique_ptr<PageSource>(source)};
    std::vector<Span> live;
    std::size_t liveBytes = 0;
};

TEST_P(PoolProperties, NoTwoLiveBlocksShareAPhysicalByteAndAllMemoryGoesBack) {
    const std::array timelines{std::make_shared<HostTimeline>(), std::make_shared<HostTimeline>(),
                               std::make_shared<HostTimeline>()};
    std::size_t peak = 0;
    for (int step = 0; step < 4000 && !HasFailure(); ++step) {
        Timeline& timeline = *timelines[random() % 4 == 0 ? random() % 3 : 0];
        if (random() % 400 == 0) {
            pool.trim();
        } else if (random() % 160 < live.size()) {
            free(random() % live.size(), timeline);
        } else {
            allocate(timeline);
        }
        peak = std::max(peak, liveBytes);
        EXPECT_EQ(pool.statistics().liveBytes, liveBytes);
        EXPECT_EQ(pool.statistics().peakLiveBytes, peak);
        expectDisjoint();
    }
    while (!live.empty()) {
        free(0, *timelines[0]);
    }
    pool.trim();
    EXPECT_EQ(pool.statistics().heldBytes, 0U);
    EXPECT_EQ(pool.statistics().invalidFrees, 0U);
    EXPECT_EQ(source->objects, 0);
}

INSTANTIATE_TEST_SUITE_P(Seeded, PoolProperties,
                         testing::Combine(testing::Values(Layout::exact, Layout::segments, Layout::range,
                                                          Layout::stitchedRange),
                                          testing::Range(1, 4)));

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

} // namespace
