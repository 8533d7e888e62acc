// How a lane gets more room: by stitching its holes, from other lanes, and last from the source.
#include <Mila/Compute/Pool/Pool.hpp>
#include <Mila/Compute/Pool/Rollback.hpp>
#include <Mila/Compute/Pool/StitchPlan.hpp>

#include <chrono>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Shares of what the pool holds, as divisors.
constexpr std::size_t negligibleShare = 1024;
constexpr std::size_t deferredShare = 8;
constexpr std::size_t growthShare = 384;
constexpr std::size_t segmentShare = 64;

constexpr std::size_t leftToOtherThreads = 128 * mebibyte;
constexpr auto idleDeviceAnswers = 200us;
constexpr auto patienceWithOwnFrees = 50ms;
constexpr std::size_t deferredBytesTolerated = 64 * mebibyte;

bool anyPending(const std::vector<Fence>& fences) {
    return std::ranges::count(fences, Timeline::Progress::pending, &Fence::poll) != 0;
}

/// Whether another thread would only come to take this memory back: it has little, or is allocating now.
bool wantedElsewhere(LaneSet& lanes, Lane& lane) {
    const void* thread = lane.lastThreadInNeed;
    if (thread == nullptr || thread == BiasedLock::thisThread() || lanes.hasClosed(lane)) {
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

/// Takes one hole's worth of `size` out of a locked lane, or else its largest holes up to `missing`.
std::vector<Extent> surrender(Lane& lender, std::size_t size, std::size_t missing, std::size_t granularity) {
    const auto takeFront = [&](Block* hole, std::size_t bytes) {
        const Address end = std::min(hole->end(), roundUp(hole->address + bytes, granularity));
        return lender.arena.surrender(hole, {hole->address, end - hole->address});
    };
    if (Block* hole = lender.arena.heap().findThoroughly(size)) {
        return {takeFront(hole, size)};
    }
    std::vector<Extent> taken;
    for (auto holes = lender.arena.holes(); missing > 0 && !holes.empty(); holes.pop_back()) {
        missing -= std::min(missing, taken.emplace_back(takeFront(holes.back(), holes.back()->size)).size);
    }
    return taken;
}

} // namespace

// An idle device answers within microseconds. Waiting for that, whenever no hole fits or much is deferred,
// makes a workload repeat its layout, and so its stitches. A busy device is waited for only now and then.
void Pool::collectPromptly(Lane& lane) {
    std::vector<Fence> fences;
    const auto start = Clock::now();
    if (const Lane::Guard guard(lane.lock); start > lane.deviceBusyUntil) {
        lane.deferred.listFences(fences);
    }
    bool busy = false;
    while (!busy && anyPending(fences)) {
        busy = Clock::now() > start + idleDeviceAnswers;
    }
    lane.collect();
    const Lane::Guard guard(lane.lock);
    lane.deviceBusyUntil = busy ? start + 10 * idleDeviceAnswers : lane.deviceBusyUntil;
    lane.collectAbove =
        lane.deferred.bytes() + std::max(std::bit_floor(pages_.held()) / deferredShare, deferredBytesTolerated);
}

// A host that runs ahead of the device would otherwise grow the pool with every block that it frees.
// The wait is bounded, because the work may be waiting for this very thread.
void* Pool::awaitOwnFrees(const Request& request) {
    Lane& lane = request.lane;
    // Without a stream a free stands for cudaFree, which would have waited, so there less is tolerated.
    const std::size_t tolerated =
        std::max(deferredBytesTolerated,
                 &lane == unordered_ ? lanes_.peakLive() / deferredShare : std::max(request.size, lanes_.peakLive()));
    for (const auto until = Clock::now() + patienceWithOwnFrees; Clock::now() < until; std::this_thread::yield()) {
        std::vector<Fence> fences;
        if (const Lane::Guard guard(lane.lock); lane.deferred.bytes() > tolerated) {
            lane.deferred.listFences(fences);
        }
        const bool pending = anyPending(fences);
        lane.collect();
        if (void* pointer = serve(request); pointer != nullptr || !pending) {
            return pointer;
        }
    }
    return nullptr;
}

void* Pool::supplyAndServe(const Request& request, bool underPressure) {
    Lane& lane = request.lane;
    const std::size_t size = underPressure ? request.size : Arena::footprint(request.size);
    lane.lastThreadInNeed = BiasedLock::thisThread();
    ++lane.threadsInNeed;
    const Rollback atEnd([&] {
        --lane.threadsInNeed;
        unreserveEmptyRanges();
    });
    if (layout_ == Layout::exact ||
        (layout_ == Layout::segments && bloated(request.size, 2))) { // Segments never merge.
        releaseIdle();
    }
    try {
        const std::scoped_lock lock(growthMutex_);
        void* pointer = layout_ == Layout::exact ? serveExactly(request) : serve(request, underPressure);
        for (; pointer == nullptr; pointer = serve(request, underPressure)) {
            supply(lane, size, underPressure);
        }
        return pointer;
    } catch (const std::bad_alloc&) {
        return nullptr;
    }
}

bool Pool::bloated(std::size_t request, std::size_t share) const noexcept {
    const std::size_t needed = std::max(lanes_.peakLive(), request);
    return pages_.held() > needed + needed / share + deferredBytesTolerated;
}

void* Pool::serveExactly(const Request& request) {
    const Extent extent = grow(request.lane, request.size, request.size, true);
    const Lane::Guard guard(request.lane.lock);
    Block* block = request.lane.arena.heap().add(extent, false);
    block->key = roundUp(block->address, request.alignment);
    return request.lane.admit(block, request.bytes);
}

void Pool::supply(Lane& lane, std::size_t size, bool underPressure) {
    const auto range = lane.growsInto.lock();
    const Address top = range && layout_ != Layout::segments ? range->top : 0;
    const bool stitching = layout_ == Layout::stitchedRange && size > source_->shape().granularity;
    std::vector<Span> holes;
    Span tail{top, 0};
    {
        const Lane::Guard guard(lane.lock);
        const std::size_t smallest = stitching ? source_->shape().granularity / 2 : size;
        for (const Block* hole : lane.arena.holes(smallest)) {
            if (hole->size >= size) {
                return; // Another thread has freed it meanwhile.
            }
            if (hole->end() == top && hole->origin == range.get()) {
                tail = *hole;
            } else if (stitching) {
                holes.push_back(*hole);
            }
        }
    }
    std::size_t available = stitching ? StitchPlan(pages_, holes, tail).bytes() : 0;
    if (available < size && !underPressure && available < tail.size + pages_.held() / negligibleShare) {
        available = 0; // A stitch would save too little to be worth its mappings.
        holes.clear();
    }
    available = std::max(available, tail.size);

    Extent grown;
    if (available < size) {
        if (borrow(lane, size, stitching ? size - available : 0, underPressure)) {
            return;
        }
        grown = grow(lane, size - available, size, underPressure);
        if (grown.origin != range.get() && tail.size != 0) {
            holes.push_back(tail);
        }
        tail = grown.origin == range.get() ? Span{tail.address, tail.size + grown.size} : grown;
    }
    Rollback rollback([&] { pages_.release(grown); });
    std::unique_ptr<Stitch> stitch;
    if (stitching && tail.size < size) {
        if (const StitchPlan plan(pages_, holes, tail); plan.bytes() >= size) {
            retireStitches(lane, false);
            unmapRetiredStitches();
            stitch = pages_.stitch(plan.pieces(pages_, size));
        }
    }
    rollback.cancel();

    const Lane::Guard guard(lane.lock);
    if (grown.size != 0) {
        lane.arena.receive(grown, layout_ != Layout::segments);
    }
    if (stitch) {
        lane.arena.stitches().add(std::move(stitch));
    }
}

// Memory changes lanes only when its work has ended. Making one stream wait for another instead
// could deadlock streams that wait for each other, as collectives do.
bool Pool::borrow(Lane& lane, std::size_t size, std::size_t missing, bool underPressure) {
    for (Lane& lender : lanes_) {
        if (&lender == &lane || lender.spareBytes() == 0 || (!underPressure && wantedElsewhere(lanes_, lender))) {
            continue;
        }
        lender.collect();
        const std::size_t smallest = missing != 0 ? 0 : size;
        if (const Lane::Guard guard(lender.lock); lender.arena.heap().findThoroughly(smallest) == nullptr) {
            continue;
        }
        static_cast<void>(lender.freeFence().poll());
        std::vector<Extent> taken;
        if (const Lane::Guard guard(lender.lock); lender.timeline->reached(lender.lastFree)) {
            taken = surrender(lender, size, missing, source_->shape().granularity);
        }
        if (!taken.empty()) {
            const Lane::Guard guard(lane.lock);
            for (const Extent& extent : taken) {
                lane.arena.receive(extent, false);
            }
            return true;
        }
    }
    return false;
}

Extent Pool::grow(Lane& lane, std::size_t missing, std::size_t size, bool underPressure) {
    // A floor in proportion to the pool keeps a long run of small requests from calling the driver for each.
    const std::size_t floor =
        underPressure ? 0
                      : stepFor(pages_.held(), layout_ == Layout::segments ? segmentShare : growthShare, 12 * mebibyte);
    const std::size_t bytes = roundUp(std::max(missing, floor), source_->shape().granularity);
    checkLimit(bytes);
    return pages_.grow(lane.growsInto, bytes, size);
}

void Pool::checkLimit(std::size_t growth) const {
    if (pages_.held() + growth > limit_) {
        throw std::bad_alloc();
    }
}

} // namespace Mila::Dnn::Compute
