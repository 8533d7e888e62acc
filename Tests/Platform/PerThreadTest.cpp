#include <Mila/Compute/Platform/PerThread.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Support/Basics.hpp>

#include <thread>

namespace InPerThreadTest {

TEST(PerThread, IsEachThreadsOwnAndNullOnceDestroyed) {
    *Detail::perThread<int>() = 7;
    bool gone = false;
    std::thread([&gone] {
        thread_local const Detail::ScopeExit last([&gone] { gone = Detail::perThread<int>() == nullptr; });
        EXPECT_EQ(*Detail::perThread<int>(), 0);
    }).join();
    EXPECT_TRUE(gone);
    EXPECT_EQ(*Detail::perThread<int>(), 7);
}

} // namespace InPerThreadTest
