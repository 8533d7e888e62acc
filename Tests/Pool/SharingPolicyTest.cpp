#include <Support/Basics.hpp>

namespace InSharingPolicyTest {

/// What lanes keep after two threads have borrowed in turn, on streams that are always found idle.
std::size_t keptSizeAfterLoans(bool interleaved) {
    const std::array<int, 2> threads{};
    Detail::SharingPolicy policy;
    policy.noteRecall();
    for (std::size_t loan = 0; loan < 2000; ++loan) {
        const int* thread = &threads[loan % 2];
        policy.noteAllocations(policy.keptSize() < mebi ? 3 : 20); // The larger the loans, the rarer.
        policy.noteLoan({thread, thread});
        policy.noteReturn(interleaved ? &threads[(loan + 1) % 2] : thread);
        policy.notePolls(false);
        policy.noteRecall();
    }
    return policy.keptSize();
}

TEST(SharingPolicy, ThreadsThatMeetKeepTheirMemoryThoughTheirStreamsAreIdle) {
    EXPECT_EQ(keptSizeAfterLoans(true), Detail::Tuning::keptSizeAlwaysAllowed);
}

TEST(SharingPolicy, ThreadsThatTakeTurnsGoOnSharing) {
    EXPECT_EQ(keptSizeAfterLoans(false), Detail::Tuning::smallBytes);
}

} // namespace InSharingPolicyTest
