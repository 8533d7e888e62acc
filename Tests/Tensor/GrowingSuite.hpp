// What buffers that grow must do, in any memory that is made of pages.
#pragma once

#include <Support/Basics.hpp>

#include <list>

template <class R> void expectEmptyCachesToHoldNothing(const StreamRef& stream) {
    const Region region("caches", R());
    const Budget budget("caches", 8 * mebi, region);
    std::list<GrowingBuffer<std::uint8_t, Budget<Region<R>>>> caches;
    for (int cache = 0; cache < 1920; ++cache) {
        caches.emplace_back(16 * mebi, budget, stream);
    }
    EXPECT_EQ(region.statistics().heldBytes, 0U);
    auto& cache = caches.back();
    const auto* const start = cache.data();
    cache.resize(7 * mebi);
    fill(cache, 5, stream);
    EXPECT_THROW(caches.front().resize(1), OutOfMemory);
    for (const std::size_t rows : {3 * mebi, std::size_t{0}}) {
        cache.resize(rows);
        region.trim();
        EXPECT_EQ(region.statistics().heldBytes, rows != 0 ? 4 * mebi : 0);
        EXPECT_EQ(budget.statistics().liveBytes, region.statistics().heldBytes);
        EXPECT_TRUE(toVector<std::uint8_t>(cache, stream) == std::vector<std::uint8_t>(rows, 5));
    }
    cache.resize(1);
    EXPECT_EQ(cache.data(), start);
    region.pool().validate();
}

/// Caches and ordinary blocks come, change and go at random. Each keeps its own byte, through sleeps too.
template <class R> void expectRandomCachesToKeepTheirBytes(std::span<const StreamRef> streams, int steps) {
    struct Sequence {
        GrowingBuffer<std::uint8_t, Region<R>> cache;
        TensorBuffer<std::uint8_t, Region<R>> other;
        StreamRef stream;
        std::uint8_t byte = 0;
    };
    const Region region("random", R());
    region.setLimit(96 * mebi);
    std::mt19937_64 random(11);
    std::list<Sequence> sequences;
    for (int step = 0; step < steps; ++step) {
        if (sequences.size() < 6) {
            const StreamRef& stream = streams[random() % streams.size()];
            sequences.push_back({GrowingBuffer<std::uint8_t, Region<R>>((8 + random() % 12) * mebi, region, stream),
                                 TensorBuffer<std::uint8_t, Region<R>>(randomSize(random, 2 * mebi), region, stream),
                                 stream, static_cast<std::uint8_t>(step)});
        }
        const auto chosen = std::next(sequences.begin(), static_cast<std::ptrdiff_t>(random() % sequences.size()));
        auto& [cache, other, stream, byte] = *chosen;
        const std::size_t before = cache.rows();
        cache.resize(random() % 4 == 0 ? 0 : random() % (8 * mebi));
        if (const std::size_t kept = std::min(before, cache.rows()); kept != 0) {
            EXPECT_THAT(toVector<std::uint8_t>(cache.slice(0, kept - 1, 1), stream), testing::ElementsAre(byte));
        }
        fill(cache.slice(0, std::min(before, cache.rows()), cache.rows() - std::min(before, cache.rows())), byte,
             stream);
        fill(other, static_cast<std::uint8_t>(~byte), stream);
        if (const auto action = random() % 40; action < 8) {
            sequences.erase(chosen);
        } else if (action == 8) {
            region.trim();
        } else if (action == 9) {
            region.sleep();
            cache.resize(cache.rows() / 2);
            region.wake();
        }
        region.pool().validate();
    }
    sequences.clear();
    region.trim();
    EXPECT_EQ(region.statistics().heldBytes, 0U);
}
