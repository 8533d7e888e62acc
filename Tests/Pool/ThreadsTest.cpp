// Threads that come and go, and free each other's blocks.
#include <Support/Basics.hpp>

#include <future>

namespace InThreadsTest {

TEST(Threads, BlocksOfAllSizesOutliveTheirThreadsAndKeepTheirBytes) {
    const CpuMemoryResource resource;
    const auto before = resource.statistics();
    std::array<std::atomic<std::size_t*>, 64> shared{};
    const auto drop = [&](std::size_t* block) {
        if (block != nullptr) {
            ASSERT_EQ(block[block[0] - 1], block[0]);
            resource.deallocate(block, block[0] * sizeof *block);
        }
    };
    const auto work = [&](unsigned seed) {
        std::mt19937_64 random(seed);
        for (std::uint64_t left = random() % 400; left > 0; --left) {
            const std::size_t words = randomSize(random, 8 * mebi) / sizeof(std::size_t);
            auto* block = static_cast<std::size_t*>(resource.allocate(words * sizeof(std::size_t)));
            block[0] = block[words - 1] = words;
            drop(random() % 2 == 0 ? block : shared[random() % shared.size()].exchange(block));
            if (random() % 2000 == 0) {
                resource.trim();
            }
        }
    };
    std::vector<std::future<void>> starters;
    for (unsigned starter = 0; starter < 4; ++starter) {
        starters.push_back(std::async(std::launch::async, [&, starter] {
            for (unsigned thread = 0; thread < 60; ++thread) {
                std::thread(work, starter * 100 + thread).join();
            }
        }));
    }
    starters.clear();
    EXPECT_NO_THROW(resource.pool().validate());
    std::ranges::for_each(shared, drop);
    EXPECT_EQ(resource.statistics().liveBytes, before.liveBytes);
    EXPECT_EQ(resource.statistics().invalidFrees, before.invalidFrees);
}

} // namespace InThreadsTest
