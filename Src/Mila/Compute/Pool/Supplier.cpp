#include <Mila/Compute/Pool/Supplier.hpp>

namespace Mila::Dnn::Compute::Detail {

using Effort = Arena::Effort;

void* Supplier::allocate(const Call& call) {
    void* pointer = widensFirst(call) ? call.lane.allocate(call.request, Effort::quick) : nullptr;
    if (pointer != nullptr) {
        return pointer;
    }
    reclaimer_->collect(call.lane, call.mayWait);
    pointer = growth_->reusesMemory() ? reuse(call) : nullptr;
    pointer = pointer != nullptr ? pointer : grow(call, Effort::thorough);
    if (pointer != nullptr) {
        return pointer;
    }
    if (++timesAtLimit_; cannotFit(call.request.bytes)) {
        return nullptr;
    }
    if (pointer = growth_->reusesMemory() ? atLimit(call) : nullptr; pointer == nullptr) {
        reclaimer_->releaseUntil([&] { return (pointer = findOrGrow(call, Effort::exhaustive)) != nullptr; });
    }
    return pointer;
}

bool Supplier::widensFirst(const Call& call) const noexcept {
    return !context_->inOrder && growth_->reusesMemory() &&
           call.lane.bytes() + call.request.size <= Tuning::leastBytesBetweenPolls;
}

void* Supplier::findOrGrow(const Call& call, Effort effort) {
    void* pointer = growth_->reusesMemory() ? call.lane.allocate(call.request, effort) : nullptr;
    return pointer != nullptr ? pointer : grow(call, Effort::exhaustive);
}

void* Supplier::reuse(const Call& call) {
    Lane& lane = call.lane;
    Partition& partition = lane.partition();
    void* pointer = nullptr;
    const auto served = [&](Effort effort = Effort::quick) {
        return (pointer = lane.allocate(call.request, effort)) != nullptr;
    };
    const auto servedAfterPolling = [&] { return partition.commons().pollUntil(lane.follower(), served); };
    if (served() || servedAfterPolling() ||
        (!context_->inOrder && reclaimer_->awaitOwnFrees(lane, call.request.size, served))) {
        return pointer;
    }
    if (served(Effort::thorough)) {
        return pointer;
    }
    if (partition.recallFor(lane, call.request.size) && (served() || servedAfterPolling())) {
        return pointer;
    }
    return bringPages(call) && (served() || servedAfterPolling()) ? pointer : nullptr;
}

// What graphs have left goes to the main partition, and a graph's gets whole free pages from there.
bool Supplier::bringPages(const Call& call) {
    Partition& own = call.lane.partition();
    Partition& main = partitions_->main();
    const bool merged = partitions_->mergeClosed();
    if (&own == &main) {
        return merged;
    }
    main.retireClosed();
    main.recallUntouched(granularity_, Arena::footprint(call.request.size));
    Commons& commons = main.commons();
    if (commons.freeBytes() < granularity_) {
        return false;
    }
    anyPending(commons.fences(nullptr, Tuning::mostPollsInRound));
    return growth_->movePages(commons, commons.filterFor(nullptr), own.commons(), call.request.size);
}

void* Supplier::grow(const Call& call, Effort effort) {
    Lane& lane = call.lane;
    Commons& commons = lane.partition().commons();
    const std::size_t size = call.request.size;
    const SharingPolicy policy = commons.withPolicy([](const SharingPolicy& now) { return now; });
    const bool loan = growth_->reusesMemory() && !lane.keepsLayout() &&
                      (size > policy.keptSize() || (size < Tuning::smallBytes && lane.bytes() < Tuning::pocketBytes));
    const auto filter = commons.filterFor(lane.follower());
    const Growth::Need need{
        .search = loan ? Arena::Search{size, commons.lentBytes(), effort, &filter}
                       : Arena::Search{size, lane.account().liveBytes.get() + lane.deferredBytes(), effort},
        .mayStitch = policy.prefersStitching(size, growth_->held(), context_->usage.peak()),
        .mayWait = call.mayWait || !growth_->reusesMemory(),
        .coarse = loan && policy.overlapsFreely(),
        .bloated = !growth_->canExtend() && bloated(lane, size)};
    if (!need.tight() && growth_->releasesFirst(need)) {
        reclaimer_->releaseIdle();
    }
    if (const auto goal = context_->extensibles.spareBytes() != 0 ? goalBefore(size) : std::nullopt) {
        reclaimer_->releaseSpare(*goal);
    }
    if (!loan && growth_->stitches() && (!policy.shares() || need.tight())) {
        lane.keepForStitch(size, granularity_);
    }
    const std::size_t mappings = growth_->mappings();
    Block* block = growth_->supply(loan ? static_cast<Space&>(commons) : lane, need);
    if (block != nullptr && block->stitch != nullptr && growth_->mappings() != mappings) {
        commons.withPolicy([&](SharingPolicy& now) { now.noteStitch(size, growth_->held(), context_->usage.peak()); });
    }
    return block != nullptr ? lane.adopt(block, call.request, loan) : nullptr;
}

// Order that the program did not ask for comes last, unless stitching has had its turn and does not end.
void* Supplier::atLimit(const Call& call) {
    Lane& lane = call.lane;
    Commons& commons = lane.partition().commons();
    const std::size_t before = commons.freeBytes();
    const bool shared = lane.partition().recallAtLimit(lane);
    const bool mayFollow = lane.follower() != nullptr && !call.timeline.replays();
    const bool followsOthers = shared && mayFollow;
    const bool followsFirst =
        followsOthers && !commons.withPolicy([](const SharingPolicy& policy) { return policy.mayStitchAtLimit(); });

    void* pointer = nullptr;
    const auto served = [&pointer](void* result) { return (pointer = result) != nullptr; };
    const auto found = [&] { return served(lane.allocate(call.request, Effort::quick)); };
    const bool recalled = commons.freeBytes() != before;
    const bool done = (shared && (found() || (recalled && commons.pollUntil(lane.follower(), found)))) ||
                      (followsFirst && served(waitOnDevice(call, takeBusyHole(call)))) ||
                      served(grow(call, Effort::exhaustive)) ||
                      (followsOthers && !followsFirst && served(waitOnDevice(call, takeBusyHole(call)))) ||
                      (followsOthers && served(waitOnDevice(call, stitchBusyHoles(call)))) ||
                      (mayFollow && served(waitForDeferred(call)));
    return done ? pointer : nullptr;
}

// The oldest that will do.
Block* Supplier::takeBusyHole(const Call& call) {
    Commons& commons = call.lane.partition().commons();
    const auto ages = commons.agesFor(call.timeline);
    const auto with = [&](std::uint64_t age, auto action) {
        const auto filter = commons.filterFor(&call.timeline, age);
        return action(Arena::Search{call.request.size, commons.lentBytes(), Effort::thorough, &filter});
    };
    const Space::Guard guard(commons.lock);
    Arena& arena = commons.arena();
    const auto first = std::ranges::partition_point(ages, [&](const auto& age) {
        return !with(age.first, [&](const Arena::Search& search) { return arena.find(search); });
    });
    return first != ages.end() ? with(first->first, [&](const Arena::Search& search) { return arena.take(search); })
                               : nullptr;
}

Block* Supplier::stitchBusyHoles(const Call& call) {
    Commons& commons = call.lane.partition().commons();
    const auto ages = commons.agesFor(call.timeline);
    Block* block = nullptr;
    std::size_t bytes = 0;
    std::size_t nextTry = call.request.size / Tuning::busyShareOfFirstStitch;
    for (auto age = ages.begin(); block == nullptr && age != ages.end(); ++age) {
        if (bytes += age->second; bytes >= nextTry || age + 1 == ages.end()) {
            const auto filter = commons.filterFor(&call.timeline, age->first);
            block = growth_->supply(commons, {{call.request.size, commons.lentBytes(), Effort::exhaustive, &filter}});
            nextTry = 2 * bytes;
        }
    }
    return block;
}

// Lends a block of the commons that is still busy, and makes the timeline wait for it.
void* Supplier::waitOnDevice(const Call& call, Block* block) {
    Commons& commons = call.lane.partition().commons();
    if (block == nullptr) {
        return nullptr;
    }
    ScopeExit rollback([&] {
        const Space::Guard guard(commons.lock);
        commons.arena().give(block);
    });
    for (const Fence& fence : commons.fencesOn(block, call.timeline)) {
        if (!call.timeline.follows(*fence.timeline, fence.ticket) && !call.timeline.waitFor(fence)) {
            return nullptr;
        }
    }
    rollback.cancel();
    return call.lane.adopt(block, call.request, true);
}

// The lane's own blocks that other timelines have used, oldest first.
void* Supplier::waitForDeferred(const Call& call) {
    void* pointer = nullptr;
    for (std::size_t before = unbounded, now = call.lane.deferredBytes(); pointer == nullptr && now < before;
         before = std::exchange(now, call.lane.deferredBytes())) {
        for (const Fence& fence : call.lane.deferredFences(true)) {
            call.timeline.waitFor(fence);
        }
        call.lane.collect();
        pointer = findOrGrow(call, Effort::thorough);
    }
    return pointer;
}

// What the pool may hold before it grows by `more`, if its peak is to stay near that of the live bytes. Empty if it
// holds about that little.
std::optional<std::size_t> Supplier::goalBefore(std::size_t more) {
    const std::size_t live = context_->usage.statistics(false).liveBytes;
    const std::size_t needed =
        std::max(context_->usage.peak(), live + more) + context_->extensibles.blocksInUse() * granularity_;
    const std::size_t tolerated = needed + needed / Tuning::idleShareForExtensible + Tuning::idleBytesForEachThread;
    return growth_->held() + more > tolerated ? std::optional(std::max<std::size_t>(needed - more, 1)) : std::nullopt;
}

void* Supplier::allocateExtensible(const Call& call, std::size_t capacity) {
    Extensibles& all = context_->extensibles;
    const std::size_t rangeBytes = pageEndFor(std::max<std::size_t>(capacity, 1), granularity_);
    Extensible* block = nullptr;
    const auto reused = [&] { return (block = all.reuse(rangeBytes, call.lane.follower())) != nullptr; };
    const auto added = [&] { return (block = growth_->addExtensible(all, rangeBytes)) != nullptr; };
    if (!reused()) {
        reclaimer_->collect(call.lane, call.mayWait);
        anyPending(all.fences());
        if (!reused() && !added() && !reclaimer_->releaseUntil(added)) {
            return nullptr;
        }
    }
    block->capacity = rangeBytes;
    return call.lane.adopt(*block);
}

// A page cannot move to the block's range, so free ones go back to the source as new ones come. A busy lane is never
// idle, and its own go with a fence.
bool Supplier::extend(Lane& lane, Extensible& block, std::size_t bytes) {
    const std::size_t size = pageEndFor(bytes, granularity_);
    if (size > block.capacity) {
        throw std::length_error("this block cannot be extended so far");
    }
    if (const std::size_t missing = size > block.size ? context_->extensibles.setSize(block, size) : 0; missing != 0) {
        if (const auto goal = goalBefore(missing)) {
            lane.giveUpAll(granularity_);
            reclaimer_->releaseIdle(*goal);
        }
        const auto attempt = [&] { return growth_->extend(context_->extensibles, block, size); };
        if (!attempt() && (cannotFit(bytes - block.requested) || !reclaimer_->releaseUntil(attempt))) {
            return false;
        }
    }
    lane.noteResize(block, bytes);
    return true;
}

// A graph may run again at any time, so a block that one uses keeps its pages.
void Supplier::shrink(Lane& lane, Extensible& block, std::size_t bytes) {
    if (const std::size_t size = pageEndFor(bytes, granularity_); size < block.size) {
        auto work = lane.workOn(block);
        if (std::ranges::none_of(work,
                                 [](const Fence& fence) { return fence.timeline->replays() && !fence.passed(); })) {
            context_->extensibles.setSize(block, size, std::move(work));
        }
    }
    lane.noteResize(block, bytes);
}

/// Whether it would not fit even if all freed memory were returned.
bool Supplier::cannotFit(std::size_t bytes) {
    return context_->usage.statistics(false).liveBytes + bytes > growth_->ceiling();
}

bool Supplier::bloated(const Lane& asker, std::size_t size) {
    const std::size_t needed = std::max(context_->usage.peak(), size);
    std::size_t tolerated = needed + needed / Tuning::idleShareForSegments + Tuning::idleBytesForEachThread;
    if (growth_->held() > tolerated) { // Other threads would only take theirs again.
        asker.partition().forEachLane([&](const Lane& lane) {
            tolerated += lane.usedByThisThread() ? 0 : std::min(lane.bytes(), Tuning::idleBytesForEachThread);
        });
    }
    return growth_->held() > tolerated;
}

} // namespace Mila::Dnn::Compute::Detail
