// How a lane gets more room: by stitching its holes, from other lanes, and last from the source.
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/Pool.hpp>
#include <Mila/Compute/Pool/StitchPlan.hpp>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;
using namespace std::chrono_literals;

// Shares of what the pool holds, as divisors.
constexpr std::size_t negligibleShare = 1024;
constexpr std::size_t deferredShare = 8;
constexpr std::size_t growthShare = 1024;
constexpr std::size_t segmentShare = 64;

constexpr auto idleDeviceAnswers = 200us;
constexpr auto patienceWithOwnFrees = 50ms;
constexpr std::size_t deferredBytesTolerated = 64 * mebibyte;

} // namespace

// An idle device answers within microseconds. Waiting for that, whenever no hole fits or much is deferred,
// makes a workload repeat its layout, and so its stitches.
void Pool::collectPromptly(Lane& lane) {
    lane.patience.await(lane.deferredFences(), idleDeviceAnswers);
    lane.collect();
    const Lane::Guard guard(lane.lock);
    lane.collectAbove =
        lane.deferred.bytes() + std::max(std::bit_floor(pages_.held()) / deferredShare, deferredBytesTolerated);
}

// A host that runs ahead of the device would otherwise grow the pool with every block that it frees.
// The wait is bounded, because the work may be waiting for this very thread.
void* Pool::awaitOwnFrees(const Request& request) {
    Lane& lane = request.lane;
    const auto awaited = lane.deferredFences();
    if (awaited.empty()) {
        return nullptr;
    }
    lane.patience.await(awaited, idleDeviceAnswers); // Growing takes longer.
    // Without a stream a free stands for cudaFree, which would have waited, so there less is tolerated.
    const std::size_t tolerated =
        std::max(deferredBytesTolerated, lane.streamless ? lanes_.peakLive() / deferredShare / lanes_.streamlessCount()
                                                         : std::max(request.size, lanes_.peakLive()));
    for (const auto until = Clock::now() + patienceWithOwnFrees; Clock::now() < until; std::this_thread::yield()) {
        std::vector<Fence> fences;
        if (const Lane::Guard guard(lane.lock); lane.deferred.bytes() > tolerated) {
            fences = lane.deferred.fences();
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
    lane.mostNeeded.set(std::max(lane.mostNeeded.get(), lane.liveBytes.get() + size));
    const ScopeExit atEnd([this] { unreserveEmptyRanges(); });
    if (layout_ == Layout::exact ||
        (layout_ == Layout::segments && bloated(request.size, 2))) { // Segments never merge.
        releaseIdle();
    }
    try {
        const std::scoped_lock lock(growthMutex_);
        void* pointer = layout_ == Layout::exact ? serveExactly(request) : serve(request, underPressure);
        const bool gathered = pointer == nullptr && stitches(size) && gather(lane);
        pointer = gathered ? serve(request, underPressure) : pointer;
        for (; pointer == nullptr; pointer = serve(request, underPressure)) {
            supply(lane, size, underPressure);
        }
        if (gathered) {
            shed(lane);
        }
        return pointer;
    } catch (const std::bad_alloc&) {
        return nullptr;
    }
}

bool Pool::stitches(std::size_t size) const noexcept {
    return layout_ == Layout::stitchedRange && size > source_->shape().granularity;
}

bool Pool::bloated(std::size_t request, std::size_t share) {
    const std::size_t needed = std::max(lanes_.peakLive(), request);
    return pages_.held() > needed + needed / share + lanes_.threadsThatGrew() * deferredBytesTolerated;
}

void* Pool::serveExactly(const Request& request) {
    const Extent extent = grow(request.lane, request.size, request.size, true);
    const Lane::Guard guard(request.lane.lock);
    return request.lane.admit(request.lane.arena.receiveInUse(extent, request.alignment), request.bytes);
}

void Pool::supply(Lane& lane, std::size_t size, bool underPressure) {
    const auto range = lane.growsInto.lock();
    const Address top = range && layout_ != Layout::segments ? range->top : 0;
    const bool stitching = stitches(size);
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
    ScopeExit rollback([&] { pages_.release(grown); });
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
        lane.arena.heap().growAt(layout_ != Layout::segments ? grown.end() : 0);
        lane.arena.receive(grown);
    }
    if (stitch) {
        lane.arena.stitches().add(std::move(stitch));
    }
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
