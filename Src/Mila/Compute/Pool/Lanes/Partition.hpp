#pragma once

#include <Mila/Compute/Pool/Lanes/LaneStore.hpp>

namespace Mila::Dnn::Compute::Detail {

/// A set of lanes with pages of its own. Memory moves between its lanes through its commons, and leaves it only in
/// whole pages. A pool has a main partition, and one for each graph.
class Partition {
public:
    explicit Partition(LaneStore& store);

    /// The timeline's lane, which is opened if it has none.
    Lane& laneOf(Timeline& timeline);

    /// A new lane for calls without a stream. It never retires.
    Lane& openStreamless(Timeline& everything);

    /// Retires the lanes whose timelines have closed. True if there were any.
    bool retireClosed();

    /// Brings other lanes' spare memory to the commons, as far as the policy lets it, for a block that `asker` has
    /// found no room for. True if any came.
    bool recallFor(Lane& asker, std::size_t size);

    /// The same for all large holes, whoever may want them back. True if the commons then has any memory.
    bool recallAtLimit(Lane& asker);

    /// Brings holes of at least `least` from the lanes whose work has ended, up to `bytes` from each.
    void recallUntouched(std::size_t least, std::size_t bytes);

    /// Calls `attempt(lane)` until it returns true, and returns that lane. No block changes lanes meanwhile.
    template <class Attempt> Lane* findLane(Attempt attempt) {
        const Mutex::Guard guard(mutex_);
        for (const Member& member : members_) {
            if (attempt(*member.lane)) {
                return member.lane;
            }
        }
        return nullptr;
    }

    template <class Visitor> void forEachLane(Visitor visit) {
        findLane([&](Lane& lane) { return visit(lane), false; });
    }

    /// For calls that ask timelines, and so must hold no lock. Any of these may retire meanwhile.
    [[nodiscard]] std::vector<Lane*> lanes() {
        return lanesIf([](const Lane& /*lane*/) { return true; });
    }

    /// If all its lanes have retired, passes its memory and blocks to `heir` and returns true. It must then be
    /// destroyed.
    [[nodiscard]] bool dissolveInto(Partition& heir);

    void validate();

    Commons& commons() noexcept { return commons_; }

    /// For a fork.
    Mutex& mutex() noexcept { return mutex_; }

private:
    struct Member {
        Lane* lane;
        const Timeline* timeline; ///< Null for a lane that never retires.
    };

    Lane& add(Timeline& timeline, Lane::Kind kind) MILA_REQUIRES(mutex_);
    bool retireClosedLocked() MILA_REQUIRES(mutex_);
    bool collectOrphans();
    bool recallFromIdle(const Lane& asker);
    bool recallHoles(const Lane& asker, std::size_t least);
    std::vector<Lane*> lanesIf(const std::function<bool(Lane&)>& chosen);

    /// Has each lender end its deferred frees and `giveUp` holes. True if any memory came to the commons.
    static bool recall(const std::vector<Lane*>& lenders, const std::function<std::size_t(Lane&)>& giveUp);

    LaneStore* store_;
    Commons commons_;
    Mutex mutex_; ///< Never held over a call to a timeline or the source.
    std::vector<Member> members_ MILA_GUARDED_BY(mutex_);
    Lane* orphans_;
};

} // namespace Mila::Dnn::Compute::Detail
