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

std::vector<Lane*> Partition::lanes() {
    std::vector<Lane*> all;
    forEachLane([&all](Lane& lane) { all.push_back(&lane); });
    return all;
}

/// Returns how much the other lanes gave up, in holes of at least `least`.
std::size_t Partition::recall(const Lane& asker, std::size_t least) {
    std::vector<Lane*> lenders;
    forEachLane([&](Lane& lane) {
        if (&lane != &asker && lane.spareBytes() >= least) {
            lenders.push_back(&lane);
        }
    });
    std::size_t given = 0;
    for (Lane* lender : lenders) {
        const std::size_t loans = lender->borrowedBytes();
        lender->collect();
        given += loans - std::min(loans, lender->borrowedBytes()) + lender->giveUp(least, unknownSize);
    }
    return given;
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
    std::vector<Lane*> idle;
    std::size_t spare = 0;
    forEachLane([&](Lane& lane) {
        if (const std::size_t own = lane.spareBytes();
            &lane != &asker && own < Tuning::mostIdleSpareBytes &&
            own > Tuning::idleSpareOverLive * lane.account().liveBytes.get()) {
            idle.push_back(&lane);
            spare += own;
        }
    });
    if (spare < Tuning::mostIdleSpareBytes) {
        return false;
    }
    for (Lane* lane : idle) {
        lane->collect();
        lane->giveUpAll(Tuning::leastPieceBytes);
    }
    return true;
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
    const bool lent = recall(asker, least) != 0;
    if (lent) {
        commons_.withPolicy([](SharingPolicy& policy) { policy.noteRecall(); });
    }
    return (commons_.lends(size) && asker.spareBytes() >= least && asker.giveUp(least, unknownSize) != 0) || lent ||
           came;
}

bool Partition::recallAtLimit(Lane& asker) {
    retireClosed();
    recall(asker, Tuning::leastRecalledBytes);
    if (commons_.freeBytes() <= Tuning::pocketBytes) {
        return false;
    }
    if (asker.spareBytes() >= Tuning::leastRecalledBytes) {
        asker.giveUp(Tuning::leastRecalledBytes, unknownSize);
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
