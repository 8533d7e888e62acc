// How free memory changes lanes. It does so only when its work has ended: making one stream wait for
// another instead could deadlock streams that wait for each other, as collectives do.
#include <Mila/Compute/Pool/Pool.hpp>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;
using namespace std::chrono_literals;

constexpr std::size_t leftToOtherThreads = 128 * mebibyte;
constexpr std::size_t gatheredShare = 128; // Of the pool. A smaller hole serves its own lane better than a stitch.
constexpr auto idleStreamAnswers = 50us;

/// Whether another thread would only come to take this memory back: it has little, or is allocating now.
bool wantedElsewhere(LaneSet& lanes, Lane& lane) {
    const void* thread = lane.lastThreadInNeed;
    if (lane.keptFor.expired() || thread == BiasedLock::thisThread() || lanes.hasClosed(lane)) {
        return false;
    }
    if (lane.spareBytes() <= leftToOtherThreads || lane.threadsInNeed > 0) {
        return true;
    }
    const std::size_t before = lane.allocations.get();
    for (const auto until = Clock::now() + 20us; before != lane.allocationsWhenIdle && Clock::now() < until;) {
        if (lane.allocations.get() != before) {
            return true;
        }
    }
    lane.allocationsWhenIdle = before;
    return false;
}

bool canLend(Lane& lane) { return lane.patience.passes(lane.freeFence(), idleStreamAnswers); }

/// Calls `move(from, to)` on the two arenas, unless work may still touch the lender's. True if anything moved.
template <class Move> bool lend(Lane& lender, Lane& lane, Move move) {
    if (!canLend(lender)) {
        return false;
    }
    const LanePairGuard guard(lender, lane);
    const std::size_t before = lane.arena.heap().bytes();
    if (lender.timeline->reached(lender.lastFree)) {
        move(lender.arena, lane.arena);
    }
    return lane.arena.heap().bytes() != before;
}

} // namespace

// Stitches made from whatever a lane happens to hold would never be the same twice, and would leave
// the pages that two lanes share unused. So streams that take turns hand their large holes on.
bool Pool::gather(Lane& lane) {
    if (streamsOverlap_ || lane.freeFence().timeline->replays()) {
        return false; // A lender might not get it back, and would grow anew.
    }
    bool gathered = false;
    for (Lane& lender : lanes_) {
        if (&lender == &lane || lender.spareBytes() == 0 || wantedElsewhere(lanes_, lender)) {
            continue;
        }
        if (!canLend(lane)) { // Asked last, since it takes a fence.
            break;
        }
        lender.collect();
        if (lend(lender, lane, [this](Arena& from, Arena& to) { from.handLarge(pages_.held() / gatheredShare, to); })) {
            gathered = true;
            // With one growing end between them, their free memory merges as one lane's would.
            const auto ours = lane.growsInto.lock();
            const auto theirs = lender.growsInto.lock();
            if (const auto range = theirs && (!ours || theirs->pages > ours->pages) ? theirs : ours) {
                lane.growsInto = range;
                const Lane::Guard guard(lane.lock);
                lane.arena.heap().growAt(range->top);
            }
        }
    }
    return gathered;
}

// A lane's next free ties all its holes to its stream. So after gathering, it keeps only what it may need.
void Pool::shed(Lane& lane) noexcept {
    const std::size_t kept = lane.mostNeeded.get() + lane.mostNeeded.get() / 4;
    if (&lane == unordered_ || lane.arena.heap().bytes() <= kept) {
        return;
    }
    const std::size_t excess = lane.arena.heap().bytes() - kept;
    try {
        lend(lane, *unordered_,
             [&](Arena& from, Arena& to) { from.handExcess(excess, source_->shape().granularity, to); });
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): the caller has a block to return.
    }
}

bool Pool::borrow(Lane& lane, std::size_t size, std::size_t missing, bool underPressure) {
    const std::size_t granularity = source_->shape().granularity;
    for (Lane& lender : lanes_) {
        if (&lender == &lane || lender.spareBytes() == 0 || (!underPressure && wantedElsewhere(lanes_, lender))) {
            continue;
        }
        lender.collect();
        const std::size_t smallest = missing != 0 ? 0 : size;
        if (const Lane::Guard guard(lender.lock); lender.arena.heap().findThoroughly(smallest) == nullptr) {
            continue;
        }
        if (lend(lender, lane, [&](Arena& from, Arena& to) { from.handEnough(size, missing, granularity, to); })) {
            return true;
        }
        const auto progress = lender.freeFence().poll();
        streamsOverlap_ =
            streamsOverlap_ || progress == Timeline::Progress::pending || progress == Timeline::Progress::reached;
    }
    return false;
}

} // namespace Mila::Dnn::Compute
