#include <Mila/Compute/Platform/Once.hpp>
#include <Support/Basics.hpp>

#include <thread>

namespace InOnceTest {

TEST(Once, TriesAgainAfterAFailureAndThenRunsOnOneThread) {
    Detail::Once once;
    EXPECT_THROW(once.run([] { throw std::range_error("not yet"); }), std::range_error);
    int runs = 0;
    std::array<std::jthread, 4> threads;
    std::ranges::generate(threads, [&] {
        return std::jthread([&] {
            once.run([&runs] { std::this_thread::sleep_for(std::chrono::milliseconds(5)), ++runs; });
            EXPECT_EQ(runs, 1);
        });
    });
}

} // namespace InOnceTest
