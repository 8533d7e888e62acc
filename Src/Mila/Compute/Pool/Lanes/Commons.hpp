#pragma once

#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/Lanes/BusySpans.hpp>
#include <Mila/Compute/Pool/Lanes/SharingPolicy.hpp>
#include <Mila/Compute/Pool/Pages/Space.hpp>

#include <functional>

namespace Mila::Dnn::Compute::Detail {

/// The one way in which memory changes lanes: a lane gives it to the commons with a fence, and a lane whose timeline
/// follows that fence takes it. Memory merges here, whoever gave it.
///
/// A lane may hold its own lock while it calls. Calls take the commons' lock, unless they are marked as needing it.
class Commons final : public Space {
public:
    /// Which memory a lane may take: what its timeline follows, or with null only what no work touches.
    [[nodiscard]] BusySpans::Filter filterFor(const Timeline* timeline,
                                              std::uint64_t awaitedAge = 0) const noexcept MILA_UNCHECKED_LOCKS {
        return {busy_, timeline, awaitedAge};
    }

    /// What a lane's timeline has queued on memory that it takes.
    struct Claim {
        Timeline::Ticket ticket = 0; ///< Others must wait for it.
        bool followsAnother = false;
    };

    /// Forgets the fences of a span that passes to that timeline, and adds them to the claim.
    void claim(Span span, const Timeline* timeline, Claim& claim) noexcept MILA_REQUIRES(lock);

    /// Makes a used block of the arena a loan.
    void lend(Block* block, const Timeline* timeline, SharingPolicy::Loan loan) noexcept MILA_REQUIRES(lock);

    /// Ends a loan. False if the host has no memory to note its fences.
    [[nodiscard]] bool takeBack(Block* block, const BusySpans::WorkPair& work) noexcept;

    /// Moves a run of a lane's arena here.
    void receive(Arena& from, const Run& run, BusySpans::Work work);

    /// Takes over a lane's whole arena, whose used blocks become loans. If it throws, nothing has moved.
    void absorb(Arena& from, BusySpans::Work work);

    /// The same for another commons, which must then be destroyed.
    void absorb(Commons& other);

    /// A used block for a loan, or null.
    Block* take(const Arena::Search& search, const Timeline* timeline) MILA_REQUIRES(lock);

    /// Memory for a lane to keep: about `wanted` bytes, and at least `search.size`. Its hole is null if there is none.
    Run findPiece(const Arena::Search& search, std::size_t wanted) MILA_REQUIRES(lock);

    /// Whether to ask before searching: so much is noted as busy that searches would slow down, or the other streams
    /// are probably idle. Then the layout is that of one stream, and does not depend on when they were last asked.
    [[nodiscard]] bool wantsPolling(const Timeline* timeline) const noexcept MILA_REQUIRES(lock) {
        return busy_.wantsPolling() || (policy_.takeIdleTurns() && busy_.hasNewsFor(timeline));
    }

    /// Frees what is set aside for small loans.
    void releasePocket() noexcept;

    /// The last fence of each timeline that `timeline` does not follow: at most `most`.
    std::vector<Fence> fences(const Timeline* timeline, std::size_t most);

    /// Asks about the memory that the timeline cannot take yet. True once `attempt` succeeds.
    bool pollUntil(const Timeline* timeline, const std::function<bool()>& attempt);

    /// The ages of that memory, each with its size, oldest first.
    std::vector<std::pair<std::uint64_t, std::size_t>> agesFor(const Timeline& timeline);

    /// What the timeline must wait for before it touches a block that it has taken ahead of time.
    std::vector<Fence> fencesOn(Block* block, const Timeline& timeline);

    /// Whether a block of that size is a loan. Any thread may ask.
    [[nodiscard]] bool lends(std::size_t size) const noexcept { return size > keptSize_.get(); }

    /// Whether a lane may use its own holes for it.
    [[nodiscard]] bool allowsOwnHoles(std::size_t size) const noexcept { return size <= largestInOwnHoles_.get(); }

    /// Calls `action(policy)` under the lock, and returns its result.
    template <class Action> auto withPolicy(Action action) {
        const Guard guard(lock);
        const ScopeExit publish([this]() MILA_UNCHECKED_LOCKS { publishPolicy(); });
        return action(policy_);
    }

    SharingPolicy& policy() noexcept MILA_REQUIRES(lock) { return policy_; }

    /// Tells this moment of the workload from others.
    [[nodiscard]] std::size_t lentBytes() const noexcept { return lentBytes_.get(); }

    /// About how much is not on loan. Any thread may ask.
    [[nodiscard]] std::size_t freeBytes() const noexcept {
        const std::size_t lent = lentBytes();
        return beyond(bytes(), lent);
    }

    void shrinkRecords() noexcept;
    void clear(Stitches& removed) noexcept;
    [[nodiscard]] std::size_t metadataBytes();

    /// Returns the used bytes.
    std::size_t validate();

private:
    void publishPolicy() noexcept MILA_REQUIRES(lock);
    Run findOnOwn(const Arena::Search& search, const Timeline& timeline) MILA_REQUIRES(lock);
    Run findAmongSmall(const Arena::Search& search) MILA_REQUIRES(lock);
    void dropPocket() noexcept MILA_REQUIRES(lock);

    /// A used block, from which small loans are cut. No work touches it.
    Block* pocket_ MILA_GUARDED_BY(lock) = nullptr;
    PlaceMemory places_ MILA_GUARDED_BY(lock);
    /// A hash of the last 32 large loans, which tells moments apart.
    std::uint64_t recentSizes_ MILA_GUARDED_BY(lock) = 0;
    BusySpans busy_ MILA_GUARDED_BY(lock);
    SharingPolicy policy_ MILA_GUARDED_BY(lock);
    Counter lentBytes_;
    alignas(64) Counter keptSize_{unbounded}; ///< These two are the policy's. Every allocation reads them.
    Counter largestInOwnHoles_{unbounded};
};

} // namespace Mila::Dnn::Compute::Detail
