#include <Mila/Compute/Platform/Parallel.hpp>
#include <Support/Basics.hpp>

#include <future>
#include <latch>
#ifdef __linux__
#include <sys/wait.h>
#endif

namespace InParallelTest {

using Detail::forEachOnThreads;
using Detail::runOnThreads;

/// Ends only if all the threads come.
void meet(std::size_t count) {
    std::latch all(static_cast<std::ptrdiff_t>(count));
    std::atomic<bool> failed{false};
    runOnThreads(count, failed, [&](std::size_t /*index*/) { all.arrive_and_wait(); });
}

TEST(Parallel, EachIndexIsDoneOnceThoughSeveralThreadsAsk) {
    const auto ask = [](unsigned seed) {
        std::mt19937 random(seed);
        for (int round = 0; round < 200; ++round) {
            std::vector<int> done(random() % 50);
            forEachOnThreads(done.size(), 1 + random() % 6, [&](std::size_t index, std::size_t) { ++done[index]; });
            EXPECT_THAT(done, testing::Each(1));
            meet(1 + random() % 4);
            std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
        }
    };
    const std::array askers{std::async(std::launch::async, ask, 1), std::async(std::launch::async, ask, 2)};
    ask(3);
}

TEST(Parallel, JobsInQuickSuccessionAreWholeAndOverWhenTheyReturn) {
    const auto ask = [](unsigned seed) {
        std::mt19937 random(seed);
        for (int round = 0; round < 3000; ++round) {
            const std::size_t count = 2 + random() % 4;
            std::array<int, 8> calls{};
            std::atomic<int> running{0};
            std::atomic<bool> failed{false};
            runOnThreads(count, failed, [&](std::size_t index) {
                ++running;
                ++calls.at(index);
                std::this_thread::yield();
                --running;
            });
            ASSERT_EQ(running, 0);
            ASSERT_EQ(calls[0], 1);
            ASSERT_THAT(calls, testing::Each(testing::Le(1)));
            ASSERT_EQ(calls.at(count), 0);
        }
    };
    auto other = std::async(std::launch::async, ask, 1);
    ask(2);
    other.get();
}

TEST(Parallel, ManyCallersShareOneSetOfHelpers) {
    std::mutex mutex;
    std::set<std::thread::id> helpers;
    const auto work = [&](std::size_t /*index*/, std::size_t thread) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        const std::scoped_lock lock(mutex);
        helpers.insert(thread != 0 ? std::this_thread::get_id() : std::thread::id());
    };
    std::vector<std::jthread> callers;
    std::generate_n(std::back_inserter(callers), 16,
                    [&] { return std::jthread([&] { forEachOnThreads(64, 16, work); }); });
    callers.clear();
    EXPECT_LE(helpers.size(), std::max<std::size_t>(Detail::System::processors(), 16));
}

TEST(Parallel, AHelpersFailureReachesTheCaller) {
    std::latch both(2);
    std::atomic<bool> failed{false};
    const auto work = [&](std::size_t index) {
        both.arrive_and_wait();
        return index == 0 ? 0 : throw std::range_error("the helper's");
    };
    EXPECT_THROW(runOnThreads(2, failed, work), std::range_error);
    EXPECT_TRUE(failed);
}

#ifdef __linux__
TEST(Parallel, AForkedChildHasHelpersOfItsOwn) {
    SKIP_UNDER_QEMU("cannot start a thread in the child of a process that had several")
    meet(4);
    if (fork() == 0) {
        alarm(60);
        meet(4);
        _exit(0);
    }
    int status = -1;
    wait(&status);
    EXPECT_EQ(status, 0);
}
#endif

} // namespace InParallelTest
