#include <Tensor/GrowingSuite.hpp>

namespace InGrowingTest {

using Dry = DryRunMemoryResource;

TEST(GrowingBuffer, HoldsOnlyThePagesOfItsRows) { expectEmptyCachesToHoldNothing<CpuMemoryResource>({}); }

TEST(GrowingBuffer, KeepsItsBytesThroughRandomCalls) {
    expectRandomCachesToKeepTheirBytes<CpuMemoryResource>(std::array{StreamRef()}, 300);
}

TEST(GrowingBuffer, TradesPagesWithOrdinaryBlocksBothWays) {
    const Dry memory;
    GrowingBuffer<char, Dry> cache(8 * gibi, memory);
    for (int round = 0; round < 3; ++round) {
        std::ignore = TensorBuffer<char, Dry>(4 * gibi, memory);
        for (std::size_t rows = 0; rows <= 4 * gibi; rows += 100 * mebi) {
            cache.resize(rows);
        }
        cache.resize(0);
    }
    EXPECT_LT(memory.statistics().waste(), 0.06);
}

TEST(GrowingBuffer, ThousandsThatWereUsedInTurnHoldLittle) {
    const Dry memory;
    std::list<GrowingBuffer<char, Dry>> caches;
    std::generate_n(std::back_inserter(caches), 1920, [&] { return GrowingBuffer<char, Dry>(gibi, memory); });
    for (auto& cache : caches) {
        cache.resize(1);
        cache.resize(0);
    }
    EXPECT_LE(memory.statistics().peakHeldBytes, 70 * mebi);
}

TEST(GrowingBuffer, ThatIsLargeWastesLittleOfItsLastPage) {
    const Dry memory;
    GrowingBuffer<char, Dry> cache(64 * gibi, memory);
    for (std::size_t rows = 128 * mebi + 1; rows < 64 * gibi; rows += rows / 3) {
        cache.resize(rows);
        EXPECT_EQ(memory.statistics().heldBytes, memory.heldForExtensible(rows));
        EXPECT_LE(memory.statistics().heldBytes, rows + rows / 64);
    }
}

TEST(GrowingBuffer, ThatIsEmptyOutlivesItsRegionsLastHandle) {
    const Dry memory;
    void* block = Region("gone", memory).allocateExtensible(0, gibi);
    memory.trim();
    memory.extend(block, 0, 5);
    EXPECT_EQ(memory.statistics().liveBytes, 5U);
    memory.deallocate(block, 5);
    EXPECT_EQ(memory.statistics().invalidFrees, 0U);
}

} // namespace InGrowingTest
