// What every resource must do. A back end joins by one line, in a list of types.
#pragma once

#include <Support/Basics.hpp>

#include <cstring>
#include <list>
#include <thread>

/// `Backend` names the resource and the fixture that it needs.
template <class R, class Fixture = testing::Test> struct Backend {
    using Resource = R;
    using Base = Fixture;
};

template <class S> class EveryResource : public S::Base {
protected:
    using R = typename S::Resource;

    static void write(void* block, std::size_t bytes, std::uint8_t value) {
        fill(TensorView<std::uint8_t, R>(static_cast<std::uint8_t*>(block), bytes), value);
    }

    static bool holds(void* block, std::size_t bytes, std::uint8_t value) {
        std::vector<std::uint8_t> seen(bytes);
        copy(TensorView<std::uint8_t, R>(static_cast<std::uint8_t*>(block), bytes),
             TensorView<std::uint8_t, CpuMemoryResource>(seen.data(), bytes));
        return seen.front() == value && std::memcmp(seen.data(), seen.data() + 1, bytes - 1) == 0;
    }
};

TYPED_TEST_SUITE_P(EveryResource);

TYPED_TEST_P(EveryResource, KeepsContentsThroughRandomCalls) {
    typename TestFixture::R resource;
    std::pmr::memory_resource& standard = resource;
    std::mt19937_64 random(7);
    std::vector<std::tuple<void*, std::size_t, std::uint8_t>> live;
    for (int step = 0; step < 400 || !live.empty(); ++step) {
        if (step >= 400 || random() % 40 < live.size()) {
            std::swap(live[random() % live.size()], live.back());
            const auto [block, bytes, value] = live.back();
            EXPECT_TRUE(this->holds(block, bytes, value)) << "at step " << step;
            standard.deallocate(block, bytes);
            live.pop_back();
        } else {
            const std::size_t bytes = randomSize(random, 12 * mebi);
            this->write(std::get<0>(live.emplace_back(standard.allocate(bytes), bytes, step)), bytes,
                        static_cast<std::uint8_t>(step));
        }
        if (step % 97 == 0) {
            resource.trim();
        }
    }
}

TYPED_TEST_P(EveryResource, AlignsAsItsTraitsOrTheCallerAsk) {
    const typename TestFixture::R resource;
    for (const std::size_t alignment : {std::size_t{1}, 4 * kibi, 2 * mebi}) {
        void* first = resource.allocate(3, alignment);
        void* second = resource.allocate(3, alignment);
        const std::size_t least =
            std::max(alignment, MemoryResourceTraits<typename TestFixture::R>::preferred_alignment);
        EXPECT_EQ((Detail::toAddress(first) | Detail::toAddress(second)) % least, 0U);
        resource.deallocate(first, 3, alignment);
        resource.deallocate(second, 3, alignment);
    }
    EXPECT_THAT([&] { return resource.allocate(8, 48); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("power of two")));
}

TYPED_TEST_P(EveryResource, GivesDistinctBlocksOfNoBytes) {
    const typename TestFixture::R resource;
    void* first = resource.allocate(0);
    void* second = resource.allocate(0);
    EXPECT_NE(first, second);
    resource.deallocate(first, 0);
    resource.deallocate(second, 0);
}

TYPED_TEST_P(EveryResource, CountsLiveAndHeldMemoryAndTrimsToNothing) {
    const typename TestFixture::R resource;
    resource.trim();
    resource.resetPeaks();
    const MemoryStatistics before = resource.statistics();
    void* block = resource.allocate(5 * mebi + 1);
    EXPECT_EQ(resource.statistics().liveBytes, 5 * mebi + 1);
    EXPECT_EQ(resource.statistics().heldBytes, 6 * mebi);
    EXPECT_GT(resource.statistics().driverCalls, before.driverCalls);
    resource.deallocate(block, 5 * mebi + 1);
    resource.trim();
    const MemoryStatistics after = resource.statistics();
    EXPECT_EQ(after.liveBytes + after.heldBytes, 0U);
    EXPECT_EQ(after.peakLiveBytes, 5 * mebi + 1);
    EXPECT_EQ(after.peakHeldBytes, 6 * mebi);
    EXPECT_EQ(after.allocations, before.allocations + 1);
}

TYPED_TEST_P(EveryResource, RefusesWhatCannotFitAndGoesOn) {
    const typename TestFixture::R resource;
    for (const std::size_t bytes : {std::numeric_limits<std::size_t>::max(), std::size_t{1} << 60}) {
        EXPECT_THROW(static_cast<void>(resource.allocate(bytes)), OutOfMemory);
    }
    resource.setLimit(8 * mebi);
    EXPECT_THAT([&] { return resource.allocate(9 * mebi); },
                ThrowsMessage<std::bad_alloc>(HasSubstr("limit 8388608 bytes")));
    resource.deallocate(resource.allocate(8 * mebi), 8 * mebi);
    resource.setLimit({});
}

TYPED_TEST_P(EveryResource, IsAHandleOnOnePool) {
    using R = typename TestFixture::R;
    void* block = R().allocate(100);
    EXPECT_EQ(R().statistics().liveBytes, 100U);
    R().deallocate(block, 100);
    EXPECT_TRUE(R() == R());
    EXPECT_FALSE(R() == DryRunMemoryResource());
}

TYPED_TEST_P(EveryResource, ServesThreadsThatFreeEachOthersBlocks) {
    const typename TestFixture::R resource;
    std::mutex mutex;
    std::set<void*> live;
    const auto work = [&] {
        for (int step = 0; step < 2000; ++step) {
            void* block = resource.allocate(1000);
            std::unique_lock lock(mutex);
            EXPECT_TRUE(live.insert(block).second);
            if (live.size() > 50) {
                block = live.extract(live.begin()).value();
                lock.unlock();
                resource.deallocate(block, 1000);
            }
        }
    };
    std::array{std::jthread(work), std::jthread(work), std::jthread(work), std::jthread(work)}.back().join();
    EXPECT_EQ(resource.statistics().liveBytes, 50'000U);
    std::ranges::for_each(live, [&](void* block) { resource.deallocate(block, 1000); });
}

TYPED_TEST_P(EveryResource, BacksAStandardAllocator) {
    using R = typename TestFixture::R;
    const TensorAllocator<double, R> allocator;
    double* block = allocator.allocate(10);
    EXPECT_EQ(R().statistics().liveBytes, 80U);
    EXPECT_TRUE((allocator == TensorAllocator<int, R>(allocator)));
    allocator.deallocate(block, 10);
    EXPECT_THROW(static_cast<void>(allocator.allocate(std::size_t{1} << 62)), std::bad_array_new_length);
    if constexpr (IsHostMemoryResource<R>) {
        const std::list<int, TensorAllocator<int, R>> numbers({1, 2, 3}, R());
        EXPECT_THAT(numbers, testing::ElementsAre(1, 2, 3));
    }
}

TYPED_TEST_P(EveryResource, GrowsABufferInPlace) {
    using R = typename TestFixture::R;
    R().trim();
    GrowingBuffer<std::uint8_t, R, 2> cache({64, mebi});
    cache.resize(3);
    auto* const start = cache.view().data();
    fill(cache, 7);
    cache.resize(21);
    fill(cache.view().slice(0, 3, 18), 9);
    EXPECT_EQ(cache.view().data(), start);
    EXPECT_TRUE(this->holds(start, 3 * mebi, 7) && this->holds(start + 3 * mebi, 18 * mebi, 9));
    if (R().canExtend()) {
        EXPECT_EQ(R().statistics().heldBytes, 22 * mebi);
        R().setLimit(30 * mebi);
        EXPECT_THROW(cache.resize(40), OutOfMemory);
        R().setLimit({});
    }
    EXPECT_THROW(cache.resize(65), std::length_error);
    EXPECT_EQ(cache.rows(), 21U);
    R().resetPeaks();
    for (int request = 0; request < 30; ++request) {
        GrowingBuffer<std::uint8_t, R>(32 * mebi).resize(32 * mebi);
    }
    EXPECT_LT(R().statistics().peakHeldBytes, 320 * mebi);
}

REGISTER_TYPED_TEST_SUITE_P(EveryResource, KeepsContentsThroughRandomCalls, AlignsAsItsTraitsOrTheCallerAsk,
                            GivesDistinctBlocksOfNoBytes, CountsLiveAndHeldMemoryAndTrimsToNothing,
                            RefusesWhatCannotFitAndGoesOn, IsAHandleOnOnePool, ServesThreadsThatFreeEachOthersBlocks,
                            BacksAStandardAllocator, GrowsABufferInPlace);
