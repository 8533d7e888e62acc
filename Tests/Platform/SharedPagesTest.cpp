#include <Mila/Compute/Platform/SharedPages.hpp>
#include <Support/Basics.hpp>

namespace InSharedPagesTest {

const std::size_t pageBytes = Detail::System::pageBytes();

TEST(SharedPages, RunsKeepTheirBytesWhileTheirNeighboursComeAndGo) {
    std::mt19937_64 random(1);
    Detail::SharedPages pages;
    std::vector<std::span<std::byte>> live;
    const auto giveOne = [&] {
        std::swap(live[random() % live.size()], live.back());
        const auto run = live.back();
        live.pop_back();
        EXPECT_EQ(run.front(), static_cast<std::byte>(run.size() / pageBytes));
        EXPECT_EQ(run.back(), run.front());
        pages.give(run.data(), run.size());
        return run;
    };
    for (int call = 0; call < 400; ++call) {
        if (live.size() > random() % 16) {
            giveOne();
            continue;
        }
        const std::size_t bytes =
            random() % 4 == 0 ? 2 * mebi : Detail::roundUp(randomSize(random, 7 * mebi), pageBytes);
        const auto run = live.emplace_back(pages.take(bytes), bytes);
        run.front() = run.back() = static_cast<std::byte>(bytes / pageBytes);
    }
    const auto last = live;
    while (!live.empty()) {
        giveOne();
    }
    for (const auto run : last) {
        EXPECT_FALSE(TestSystem::isMapped(run.data()) || TestSystem::isMapped(&run.back() + 1 - pageBytes));
    }
}

} // namespace InSharedPagesTest
