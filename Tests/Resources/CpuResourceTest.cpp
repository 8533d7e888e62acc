#include <Resources/ResourceSuite.hpp>

#include <latch>

INSTANTIATE_TYPED_TEST_SUITE_P(Cpu, EveryResource, Backend<CpuMemoryResource>, );

namespace InCpuResourceTest {

TEST(CpuResource, ServesTheDestructorsOfThreadLocals) {
    std::jthread([] {
        thread_local std::vector<int, TensorAllocator<int, CpuMemoryResource>> madeFirst;
        madeFirst.resize(1000);
    }).join();
    EXPECT_EQ(CpuMemoryResource().statistics().liveBytes, 0U);
}

TEST(CpuResource, PassesTheMemoryOfEndedThreadsToNewOnes) {
    const CpuMemoryResource resource;
    resource.trim();
    for (int thread = 0; thread < 50; ++thread) {
        std::jthread([&] { resource.deallocate(resource.allocate(4 * mebi), 4 * mebi); }).join();
    }
    EXPECT_EQ(resource.statistics().heldBytes, 4 * mebi);
}

TEST(CpuResource, TinyBlocksAreApartExactAndCheap) {
    const CpuMemoryResource resource;
    resource.trim();
    std::mt19937_64 random(1);
    std::vector<std::span<char>> blocks(200'000);
    std::size_t live = 0;
    const auto make = [&](std::span<char>& block) {
        const std::size_t bytes = 1 + random() % (random() % 8 == 0 ? 600 : 64);
        block = {static_cast<char*>(resource.allocate(bytes)), bytes};
        std::ranges::fill(block, static_cast<char>(bytes));
        live += bytes;
    };
    const auto drop = [&](std::span<char> block) {
        ASSERT_EQ(std::ranges::count(block, static_cast<char>(block.size())), std::ssize(block));
        ASSERT_EQ(Detail::toAddress(block.data()) % 64, 0U);
        resource.deallocate(block.data(), random() % 4 == 0 ? unknownSize : block.size());
        live -= block.size();
    };
    std::jthread([&] { std::ranges::for_each(blocks, make); }).join(); // They outlive their thread.
    EXPECT_LT(resource.pool().metadataBytes(), 32 * blocks.size());
    for (int step = 0; step < 100'000; ++step) {
        auto& block = blocks[random() % blocks.size()];
        drop(block);
        make(block);
    }
    resource.trim();
    EXPECT_NO_THROW(resource.pool().validate());
    EXPECT_EQ(resource.statistics().liveBytes, live);
    EXPECT_EQ(resource.statistics().liveBlocks, blocks.size());
    std::ranges::for_each(blocks, drop);
    resource.trim();
    EXPECT_EQ(resource.statistics().heldBytes, 0U);
}

TEST(CpuResource, AWrongFreeOfATinyBlockChangesNothing) {
    const CpuMemoryResource resource;
    std::vector<void*> blocks(100);
    std::ranges::generate(blocks, [&] { return resource.allocate(100); });
    const auto before = resource.statistics();
    resource.deallocate(blocks.back(), 101);
    resource.deallocate(static_cast<char*>(blocks.back()) + 64, 100);
    std::ranges::for_each(blocks, [&](void* block) { resource.deallocate(block, 100); });
    resource.deallocate(blocks.back(), 100);
    EXPECT_EQ(resource.statistics().invalidFrees, before.invalidFrees + 3);
    EXPECT_EQ(resource.statistics().liveBytes, before.liveBytes - 100 * blocks.size());
}

TEST(CpuResource, WorkersThatTakeTurnsShareTheirMemory) {
    const CpuMemoryResource resource;
    resource.trim();
    resource.resetPeaks();
    std::latch end(1);
    std::vector<std::jthread> workers;
    for (int worker = 0; worker < 12; ++worker) {
        std::latch done(1);
        workers.emplace_back([&] {
            std::vector<void*> blocks(worker % 2 == 0 ? 1024 : 8);
            std::ranges::generate(blocks, [&] { return resource.allocate(64 * mebi / blocks.size()); });
            std::ranges::for_each(blocks, [&](void* block) { resource.deallocate(block, unknownSize); });
            done.count_down();
            end.wait();
        });
        done.wait();
    }
    end.count_down();
    EXPECT_LT(resource.statistics().waste(), 0.25);
}

TEST(Budget, HasAHardLimitAndItsOwnStatistics) {
    const Budget weights("weights", 1000, CpuMemoryResource());
    using Buffer = TensorBuffer<char, Budget<CpuMemoryResource>>;
    {
        const Buffer first(600, weights);
        EXPECT_THAT([&] { return Buffer(401, weights); },
                    ThrowsMessage<OutOfMemory>(AllOf(HasSubstr("\"weights\""), HasSubstr("live 600"))));
        const Buffer second(400, weights);
    }
    EXPECT_EQ(weights.statistics().liveBytes, 0U);
    EXPECT_EQ(weights.statistics().peakLiveBytes, 1000U);
    EXPECT_EQ(weights.statistics().allocations, 2U);
}

TEST(Budget, KeepsItsLimitAcrossThreads) {
    const Budget shared("shared", 1000, CpuMemoryResource());
    std::atomic<std::uint64_t> served{0};
    const auto compete = [&] {
        for (int round = 0; round < 5000; ++round) {
            try {
                const TensorBuffer<char, Budget<CpuMemoryResource>> buffer(400, shared);
                ++served;
            } catch (const OutOfMemory& error) {
                EXPECT_EQ(error.figures().liveBytes, 800U);
            }
        }
    };
    std::vector<std::jthread> threads;
    std::generate_n(std::back_inserter(threads), 4, [&] { return std::jthread(compete); });
    threads.clear();
    EXPECT_EQ(shared.statistics().liveBytes, 0U);
    EXPECT_LE(shared.statistics().peakLiveBytes, 800U);
    EXPECT_EQ(shared.statistics().allocations, served);
}

TEST(Budget, ChargesAGrowingBufferWithThePagesThatItHolds) {
    const Budget cache("cache", 5 * mebi, CpuMemoryResource());
    {
        GrowingBuffer<char, Budget<CpuMemoryResource>> buffer(gibi, cache);
        EXPECT_EQ(cache.statistics().liveBytes, 0U);
        buffer.resize(3 * mebi);
        EXPECT_THROW(buffer.resize(4 * mebi + 1), OutOfMemory);
        EXPECT_EQ(cache.statistics().liveBytes, 4 * mebi);
        buffer.resize(1);
        EXPECT_EQ(cache.statistics().liveBytes, 2 * mebi);
    }
    EXPECT_EQ(cache.statistics().liveBytes, 0U);
}

TEST(Budget, IsNotRefundedForAWrongFree) {
    Budget budget("small", 1000, CpuMemoryResource());
    void* block = budget.allocate(800);
    budget.deallocate(block, 800);
    budget.deallocate(block, 800);
    EXPECT_EQ(budget.statistics().liveBytes, 0U);
}

TEST(Budget, IsRefundedForAFreeOfUnknownSize) {
    const Budget budget("small", 1000, CpuMemoryResource());
    budget.deallocateAsync(budget.allocateAsync(800, {}), unknownSize, {});
    EXPECT_EQ(budget.statistics().liveBytes, 0U);
}

TEST(Budget, IsRefundedWhenTheResourceRefuses) {
    const DryRunMemoryResource resource;
    resource.setLimit(2 * mebi);
    const Budget budget("large", gibi, resource);
    EXPECT_THROW(static_cast<void>(budget.allocateAsync(4 * mebi, {})), OutOfMemory);
    EXPECT_EQ(budget.statistics().liveBytes, 0U);
}

TEST(DryRunResource, GivesTheFootprintOfModelCodeWithoutTouchingMemory) {
    const DryRunMemoryResource resource;
    TensorBuffer<Half, DryRunMemoryResource, 2> weights({40 * kibi, mebi}, resource);
    {
        Scratch scratch(resource);
        const auto part = scratch.take<Half>(kibi, mebi);
        copy(weights.view().slice(0, 0, kibi), part);
        fill(part, {});
    }
    EXPECT_EQ(resource.statistics().peakHeldBytes, 82 * gibi);
    EXPECT_EQ(resource.statistics().liveBytes, 80 * gibi);
}

} // namespace InCpuResourceTest
