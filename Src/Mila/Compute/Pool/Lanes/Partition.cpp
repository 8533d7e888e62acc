#include <Mila/Compute/Pool/Lanes/Partition.hpp>

namespace Mila::Dnn::Compute::Detail {

Partition::Partition(LaneStore& store) MILA_UNCHECKED_LOCKS
    : store_(&store),
      orphans_(&add(*std::make_shared<HostTimeline>(), Lane::Kind::orphans)) {}

Lane& Partition::add(Timeline& timeline, Lane::Kind kind) {
    members_.reserve(std::bit_ceil(members_.size() + 1));
    Lane& lane = store_->open(timeline, kind, *this, commons_);
    members_.push_back({&lane, kind == Lane::Kind::ordinary ? &timeline : nullptr});
    return lane;
}

Lane& Partition::laneOf(Timeline& timeline) {
    const Mutex::Guard guard(mutex_);
    if (const auto known = std::ranges::find(members_, &timeline, &Member::timeline); known != members_.end()) {
        return *known->lane;
    }
    retireClosedLocked();
    return add(timeline, Lane::Kind::ordinary);
}

Lane& Partition::openStreamless(Timeline& everything) {
    const Mutex::Guard guard(mutex_);
    return add(everything, Lane::Kind::streamless);
}

bool Partition::retireClosed() {
    const Mutex::Guard guard(mutex_);
    return retireClosedLocked();
}

bool Partition::retireClosedLocked() {
    const std::size_t before = members_.size();
    for (std::size_t index = before; index-- > 0;) {
        if (const auto [lane, timeline] = members_[index];
            timeline != nullptr && timeline->closed() && lane->retire(*orphans_)) {
            members_[index] = members_.back();
            members_.pop_back();
            store_->put(*lane);
        }
    }
    if (members_.size() != before && commons_.freeBytes() > Tuning::pocketBytes) {
        commons_.withPolicy([](SharingPolicy& policy) { policy.noteRecall(); });
    }
    return members_.size() != before;
}

std::vector<Lane*> Partition::lanesIf(const std::function<bool(Lane&)>& chosen) {
    std::vector<Lane*> found;
    forEachLane([&](Lane& lane) {
        if (chosen(lane)) {
            found.push_back(&lane);
        }
    });
    return found;
}

bool Partition::recall(const std::vector<Lane*>& lenders, const std::function<std::size_t(Lane&)>& giveUp) {
    bool came = false;
    for (Lane* lender : lenders) {
        const std::size_t loans = lender->borrowedBytes();
        lender->collect();
        came = giveUp(*lender) != 0 || lender->borrowedBytes() < loans || came;
    }
    return came;
}

bool Partition::recallHoles(const Lane& asker, std::size_t least) {
    return recall(lanesIf([&](const Lane& lane) { return &lane != &asker && lane.spareBytes() >= least; }),
                  [least](Lane& lane) { return lane.giveUp(least, unbounded); });
}

void Partition::recallUntouched(std::size_t least, std::size_t bytes) {
    recall(lanesIf([least](const Lane& lane) { return lane.spareBytes() >= least; }),
           [&](Lane& lane) { return lane.freeFence().passed() ? lane.giveUp(least, bytes) : 0; });
}

bool Partition::collectOrphans() {
    const std::size_t before = orphans_->borrowedBytes();
    if (orphans_->spareBytes() != 0) {
        orphans_->collect();
    }
    return orphans_->borrowedBytes() < before;
}

// Each has holes too small to be asked for, but there may be hundreds.
bool Partition::recallFromIdle(const Lane& asker) {
    std::size_t spare = 0;
    const auto idle = lanesIf([&](Lane& lane) {
        const std::size_t own = lane.spareBytes();
        const bool counts = &lane != &asker && own < Tuning::mostIdleSpareBytes &&
                            own > Tuning::idleSpareOverLive * lane.account().liveBytes.get();
        spare += counts ? own : 0;
        return counts;
    });
    return spare >= Tuning::mostIdleSpareBytes &&
           recall(idle, [](Lane& lane) { return lane.giveUpAll(Tuning::leastPieceBytes); });
}

bool Partition::recallFor(Lane& asker, std::size_t size) {
    bool came = retireClosed();
    came = collectOrphans() || came;
    came = recallFromIdle(asker) || came;
    if (std::max(size, asker.bytes()) < Tuning::leastRecalledBytes) {
        return came;
    }
    const std::size_t least =
        commons_.withPolicy([this](const SharingPolicy& policy) { return policy.leastRecalled(commons_.bytes()); });
    const bool lent = recallHoles(asker, least);
    if (lent) {
        commons_.withPolicy([](SharingPolicy& policy) { policy.noteRecall(); });
    }
    return (commons_.lends(size) && asker.spareBytes() >= least && asker.giveUp(least, unbounded) != 0) || lent || came;
}

bool Partition::recallAtLimit(Lane& asker) {
    retireClosed();
    recallHoles(asker, Tuning::leastRecalledBytes);
    if (commons_.freeBytes() <= Tuning::pocketBytes) {
        return false;
    }
    if (asker.spareBytes() >= Tuning::leastRecalledBytes) {
        asker.giveUp(Tuning::leastRecalledBytes, unbounded);
    }
    commons_.withPolicy([](SharingPolicy& policy) { policy.noteLimit(); });
    return true;
}

bool Partition::dissolveInto(Partition& heir) {
    const Mutex::Guard guard(mutex_);
    if (retireClosedLocked(); members_.size() > 1 || !orphans_->retire(*heir.orphans_)) {
        return false;
    }
    members_.clear();
    store_->put(*orphans_);
    return true;
}

void Partition::validate() {
    std::size_t borrowed = 0;
    forEachLane([&borrowed](Lane& lane) { borrowed += lane.validate(); });
    ensure(borrowed == commons_.validate(), "every loan has a lane");
}

} // namespace Mila::Dnn::Compute::Detail
