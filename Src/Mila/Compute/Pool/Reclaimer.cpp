#include <Mila/Compute/Pool/Reclaimer.hpp>
#include <Mila/Compute/Pool/Recorder.hpp>
#include <Mila/Compute/Pool/Tuning.hpp>

namespace Mila::Dnn::Compute::Detail {
namespace {

/// Waits until a fence passes, and drops it. False if none is left that can.
bool awaitAny(std::vector<Fence>& fences, Timeline& everything) {
    bool finished = false;
    for (auto pause = Tuning::firstPause; !fences.empty(); pause = std::min(pause * 2, Tuning::longestPause)) {
        bool passed = false;
        std::shared_ptr<Timeline> pending;
        std::erase_if(fences, [&](const Fence& fence) {
            const auto progress = fence.poll();
            passed = passed || progress == Timeline::Progress::reached;
            pending = !pending && progress == Timeline::Progress::pending ? fence.timeline : pending;
            return progress != Timeline::Progress::pending && (progress != Timeline::Progress::unfenced || finished);
        });
        if (passed) {
            return true;
        }
        if (pending) {
            pending->pause(pause);
        } else if (!fences.empty()) {
            everything.finish();
            finished = true;
        }
    }
    return false;
}

void append(std::vector<Fence>& fences, const std::vector<Fence>& more) {
    fences.insert(fences.end(), more.begin(), more.end());
}

} // namespace

std::size_t Reclaimer::backlogLimit(std::size_t share, std::size_t least) const noexcept {
    return std::max(least, std::bit_floor(context_->usage.peak()) / share);
}

void Reclaimer::settleBacklog() {
    context_->everything->finish();
    for (const auto& partition : partitions_->all()) {
        for (Lane* lane : partition->lanes()) {
            if (lane->spareBytes() != 0) {
                lane->collect();
            }
        }
    }
}

// When to settle depends on the calls alone, so a workload repeats its layout.
void Reclaimer::collect(Lane& lane, bool mayWait) {
    lane.collect();
    const std::size_t backlog = context_->backlog.bytes;
    if (!mayWait) {
        if (backlog > Tuning::leastBacklog) {
            backlogHurts_ = true;
        }
        return;
    }
    if (backlog > backlogLimit(Tuning::backlogShareBeforeGrowing, Tuning::leastBacklogBeforeGrowing)) {
        settleBacklog();
    }
    if (lane.kind() == Lane::Kind::streamless) {
        lane.collectAfter(backlogLimit(Tuning::backlogShare, Tuning::leastBacklog));
    }
}

void Reclaimer::clearBacklog() {
    if (backlogHurts_.load(std::memory_order_relaxed) &&
        context_->backlog.bytes > backlogLimit(Tuning::backlogShare, Tuning::leastBacklog)) {
        settleBacklog();
    }
}

// Memory that the host writes is reused only after its work, so a host that runs ahead would grow the pool with every
// block that it frees.
bool Reclaimer::awaitOwnFrees(Lane& lane, std::size_t size, const std::function<bool()>& attempt) {
    const std::size_t tolerated = std::max({Tuning::leastBacklog, size, context_->usage.peak()});
    const auto now = std::chrono::steady_clock::now;
    for (const auto until = now() + Tuning::longestWaitForOwnFrees; lane.deferredBytes() > tolerated && now() < until;
         std::this_thread::yield()) {
        const bool pending = lane.collect();
        if (const bool served = attempt(); served || !pending) {
            return served;
        }
    }
    return false;
}

// A busy lane is always freeing more, so waiting first and taking its holes afterwards might never end.
std::vector<Fence> Reclaimer::recallAll(std::size_t leastHole, bool onlyReady) {
    std::vector<Fence> outstanding;
    partitions_->mergeClosed();
    for (const auto& partition : partitions_->all()) {
        partition->retireClosed();
        Stitches idle;
        const ScopeExit retire([&] { growth_->retire(idle); });
        for (Lane* lane : partition->lanes()) {
            lane->collect();
            append(outstanding, lane->deferredFences());
            const Fence fence = lane->freeFence();
            if (const auto progress = fence.poll();
                progress == Timeline::Progress::reached || (!onlyReady && progress != Timeline::Progress::blocked)) {
                lane->evictStitches(0, idle);
                lane->giveUpAll(leastHole);
            }
        }
        partition->commons().releasePocket();
        partition->commons().evictStitches(0, idle);
        append(outstanding, partition->commons().fences(nullptr, unbounded));
    }
    append(outstanding, growth_->retiredFences());
    append(outstanding, context_->extensibles.fences());
    return outstanding;
}

void Reclaimer::releaseUnused(bool discard, std::size_t goal) {
    releaseSpare(goal);
    for (const auto& partition : partitions_->all()) {
        Commons& commons = partition->commons();
        anyPending(commons.fences(nullptr, unbounded));
        growth_->releasePages(commons, commons.filterFor(nullptr), discard, goal);
    }

    source_->tidy();
}

void Reclaimer::releaseSpare(std::size_t goal) {
    if (const std::size_t held = growth_->held(); held > goal || goal == 0) {
        anyPending(context_->extensibles.fences());
        growth_->releaseSpare(context_->extensibles, goal != 0 ? held - goal : unbounded);
    }
}

void Reclaimer::releaseIdle(std::size_t goal) {
    recallAll(source_->shape().granularity, true);
    releaseUnused(false, goal);
}

void Reclaimer::fenceDeferredFrees() {
    for (const auto& partition : partitions_->all()) {
        for (Lane* lane : partition->lanes()) {
            if (const auto timeline = lane->freeFence().timeline; timeline && lane->deferredBytes() != 0) {
                timeline->fence();
            }
        }
    }
}

// Only one whose end CUDA reports, which it does late.
bool Reclaimer::pollFindsAGraphInTheWay() {
    std::vector<Fence> fences;
    for (const auto& partition : partitions_->all()) {
        append(fences, partition->commons().fences(nullptr, unbounded));
        for (Lane* lane : partition->lanes()) {
            if (lane->spareBytes() != 0) {
                fences.push_back(lane->freeFence());
                append(fences, lane->deferredFences());
            }
        }
    }
    append(fences, context_->extensibles.fences());
    return std::ranges::count_if(fences, [](const Fence& fence) {
               return fence.poll() == Timeline::Progress::blocked && !fence.timeline->keepsLayout();
           }) != 0;
}

bool Reclaimer::reclaim(std::size_t leastHole, const std::function<bool()>& enough) {
    const bool graphsMayEnd = pollFindsAGraphInTheWay();
    // The first round frees the deferred blocks into their lanes, and the second recalls them from there.
    const auto inTwoRounds = [&] {
        for (int round = 0; round < 2; ++round) {
            auto fences = recallAll(leastHole, false);

            do {
                if (releaseUnused(false); enough()) {
                    return true;
                }
            } while (awaitAny(fences, *context_->everything));
        }
        return false;
    };
    if (const bool done = inTwoRounds(); done || !graphsMayEnd) {
        return done;
    }
    context_->everything->finish();
    context_->everything->pause(Tuning::graphEndDelay);
    return inTwoRounds();
}

bool Reclaimer::releaseUntil(const std::function<bool()>& enough) {
    return reclaim(0, [&] { return growth_->awaitReleases(), enough(); });
}

void Reclaimer::trim() {
    backlogHurts_ = false;
    const std::size_t records = partitions_->metadataBytes();
    reclaim(Tuning::leastTrimmedBytes, [] { return false; });
    releaseUnused(true);
    partitions_->forEach([](Partition& partition) {
        partition.forEachLane([](Lane& lane) { lane.shrinkRecords(); });
        partition.commons().shrinkRecords();
        partition.commons().withPolicy([](SharingPolicy& policy) { policy = {}; });
    });
    if (records >= partitions_->metadataBytes() + Tuning::recordsWorthReturning) {
        System::trimMalloc();
    }
}

void Reclaimer::trim(std::uint64_t partition) {
    if (const auto closed = partitions_->find(partition)) {
        closed->retireClosed();
        Commons& commons = closed->commons();
        commons.releasePocket();
        Stitches idle;
        commons.evictStitches(0, idle);
        growth_->retire(idle);
        for (auto fences = commons.fences(nullptr, unbounded); awaitAny(fences, *context_->everything);) {
        }
        growth_->releasePages(commons, commons.filterFor(nullptr), false);
    }
    partitions_->mergeClosed();
}

void Reclaimer::releaseAll(bool remember) {
    std::set<Address> lost;
    partitions_->forEachLane([&](Lane& lane) {
        lane.forEachLive([&](void* pointer, std::size_t /*bytes*/, const Timeline& timeline) {
            if (remember) {
                lost.insert(toAddress(pointer));
            }
            processWide<Recorder>().freed(context_->name, pointer, timeline, true);
        });
    });
    growth_->noteLost(std::move(lost)); // First, or a free that comes meanwhile would count as invalid.
    Stitches stitches;
    partitions_->forEachLane([&](Lane& lane) { lane.clear(stitches); });
    partitions_->forEach([&](Partition& partition) { partition.commons().clear(stitches); });
    growth_->releaseAll(stitches, context_->extensibles);
}

} // namespace Mila::Dnn::Compute::Detail
