// How a lane gets more room: by stitching its holes, from other lanes, and last from the source.
#include <Mila/Compute/Platform/PerThread.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/Pool.hpp>
#include <Mila/Compute/Pool/StitchPlan.hpp>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;

// Shares of what the pool holds, as divisors.
constexpr std::size_t negligibleShare = 1024;

constexpr std::size_t growthShare = 1024;
constexpr std::size_t segmentShare = 64;

constexpr std::size_t slackForEachThread = 64 * mebibyte;

struct ThreadLife {
    std::shared_ptr<void> token = std::make_shared<char>();
};

} // namespace

void* Pool::supplyAndServe(const Request& request, bool underPressure) {
    Lane& lane = request.lane;
    const std::size_t size = underPressure ? request.size : Arena::footprint(request.size);
    lane.lastThreadInNeed = BiasedLock::thisThread();
    lane.mostNeeded.set(std::max(lane.mostNeeded.get(), lane.liveBytes.get() + size));
    const bool mayRelease = request.mayWait || layout_ == Layout::exact || !source_->shape().releaseWaits;
    const ScopeExit atEnd([&] {
        if (mayRelease) {
            unreserveEmptyRanges();
        }
    });
    if (layout_ == Layout::exact || (layout_ == Layout::segments && mayRelease && bloated(request.size, 2))) {
        releaseIdle(); // Segments never merge.
    }
    try {
        const std::scoped_lock lock(growthMutex_);
        const auto* thread = perThread<ThreadLife>();
        lane.keptFor = thread != nullptr ? thread->token : nullptr;
        void* pointer = layout_ == Layout::exact ? serveExactly(request) : serve(request, underPressure);
        const bool gathered = pointer == nullptr && stitches(request.size) && gather(lane);
        pointer = gathered ? serve(request, underPressure) : pointer;
        for (; pointer == nullptr; pointer = serve(request, underPressure)) {
            supply(request, size, underPressure);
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
    return layout_ == Layout::stitchedRange && size > source_->shape().granularity && Arena::takesStitches(size);
}

bool Pool::bloated(std::size_t request, std::size_t share) {
    const std::size_t needed = std::max(lanes_.peakLive(), request);
    return pages_.held() > needed + needed / share + lanes_.threadsThatGrew() * slackForEachThread;
}

void* Pool::serveExactly(const Request& request) {
    const Extent extent = grow(request.lane, request.size, request.size, true);
    ScopeExit rollback([&] { pages_.release(extent); });
    const Lane::Guard guard(request.lane.lock);
    Block* block = request.lane.arena.receiveInUse(extent, request.alignment);
    rollback.cancel();
    return request.lane.admit(block, request.bytes);
}

// A call that may not wait cannot release the segments that it has outgrown. Doubling keeps their sum in proportion.
std::size_t Pool::segmentFor(const Request& request, std::size_t size) {
    const bool doubles = source_->shape().releaseWaits && !request.mayWait && size > largestSegment_ &&
                         std::bit_ceil(size) <= capacity_ && bloated(size, 2);
    size = doubles ? std::bit_ceil(size) : size;
    largestSegment_ = std::max(largestSegment_, size);
    return size;
}

void Pool::supply(const Request& request, std::size_t size, bool underPressure) {
    Lane& lane = request.lane;
    const auto range = lane.growsInto.lock();
    const Address top = range && layout_ != Layout::segments ? range->top : 0;
    const bool stitching = stitches(request.size);
    std::vector<Span> holes;
    Span tail{top, 0};
    {
        const Lane::Guard guard(lane.lock);
        if (stitching) {
            lane.arena.stitches().reserve();
        }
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
        holes.reserve(holes.size() + 1);
        const bool segment = layout_ == Layout::segments && !underPressure;
        grown = grow(lane, segment ? segmentFor(request, size) : size - available, size, underPressure);
        if (grown.origin != range.get() && tail.size != 0) {
            holes.push_back(tail);
        }
        tail = grown.origin == range.get() ? Span{tail.address, tail.size + grown.size} : grown;
    }
    std::unique_ptr<Stitch> stitch;
    ScopeExit rollback([&] {
        if (stitch) {
            pages_.unstitch(*stitch);
        }
        pages_.release(grown);
    });
    if (stitching && tail.size < size) {
        if (const StitchPlan plan(pages_, holes, tail); plan.bytes() >= size) {
            retireStitches(lane, source_->addressRoom().value_or(noLimit) / 8);
            unmapRetiredStitches();
            stitch = pages_.stitch(plan.pieces(pages_, size));
        }
    }

    const Lane::Guard guard(lane.lock);
    lane.arena.heap().reserveRecords(ExtentHeap::recordsToMove);
    rollback.cancel();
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
