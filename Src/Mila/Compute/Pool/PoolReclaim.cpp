// How a pool gives memory back: on request, when memory runs out, and when the source has lost it.
#include <Mila/Compute/Pool/Pool.hpp>

#include <chrono>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;
using namespace std::chrono_literals;

/// Waits until a fence passes, and drops it. False if none is left that can.
bool awaitAny(std::vector<Fence>& fences) {
    for (auto pause = 10us; !fences.empty(); pause = std::min(pause * 2, 1000us)) {
        bool passed = false;
        std::erase_if(fences, [&passed](const Fence& fence) {
            const auto progress = fence.poll();
            passed = passed || progress == Timeline::Progress::reached;
            return progress != Timeline::Progress::pending;
        });
        if (passed) {
            return true;
        }
        std::this_thread::sleep_for(pause);
    }
    return false;
}

bool anyBlocked(const LaneSet& lanes) {
    std::vector<Fence> fences;
    for (Lane& lane : lanes) {
        fences.push_back(lane.freeFence());
        std::ranges::copy(lane.deferredFences(), std::back_inserter(fences));
    }
    return std::ranges::count(fences, Timeline::Progress::blocked, &Fence::poll) != 0;
}

} // namespace

void Pool::trim() {
    streamsOverlap_ = false;
    reclaim([this] {
        releaseUnused();
        return false;
    });
}

void* Pool::serveUnderPressure(std::size_t bytes, const std::function<void*()>& attempt) {
    void* pointer = attempt();
    const auto retry = [&] {
        releaseUnused();
        while (rangesInFlight_ > 0) { // Another thread is giving memory back.
            std::this_thread::sleep_for(100us);
        }
        pointer = attempt();
        return pointer != nullptr;
    };
    while (pointer == nullptr && !reclaim(retry)) {
        OutOfMemoryHandler handler;
        {
            const std::scoped_lock lock(growthMutex_);
            handler = handler_;
        }
        if (!handler || !handler(bytes)) {
            throwOutOfMemory(bytes);
        }
    }
    return pointer;
}

// The first round frees the deferred blocks into their lanes, and the second recalls them from there.
bool Pool::reclaim(const std::function<bool()>& enough) {
    if (anyBlocked(lanes_)) { // CUDA reports a graph's end from a thread of its own, a moment late.
        std::this_thread::sleep_for(5ms);
    }
    for (int round = 0; round < 2; ++round) {
        auto fences = recall(false);
        do {
            if (enough()) {
                return true;
            }
        } while (awaitAny(fences));
    }
    return false;
}

// Moves the lanes' holes to the unordered lane, where they merge once their work has ended. A busy
// lane is always freeing more, so waiting first and taking them afterwards might never end.
std::vector<Fence> Pool::recall(bool onlyReady) {
    std::vector<Fence> outstanding;
    const std::scoped_lock lock(growthMutex_);
    for (Lane& lane : lanes_) {
        lane.collect();
        const auto progress = lane.freeFence().poll();
        if (progress == Timeline::Progress::blocked || (onlyReady && progress != Timeline::Progress::reached)) {
            continue;
        }
        retireStitches(lane, true);
        if (&lane == unordered_) {
            continue;
        }
        std::vector<Extent> holes;
        Fence fence;
        {
            const Lane::Guard guard(lane.lock);
            fence = {lane.timeline, lane.lastFree};
            holes = lane.arena.surrenderAll();
        }
        const Lane::Guard guard(unordered_->lock);
        for (const Extent& hole : holes) {
            Block* block = unordered_->arena.heap().add(hole);
            block->requested = block->size;
            unordered_->defer(block, *fence.timeline, fence.ticket);
        }
    }
    for (Lane& lane : lanes_) {
        std::ranges::copy(lane.deferredFences(), std::back_inserter(outstanding));
    }
    std::ranges::transform(retired_, std::back_inserter(outstanding), &RetiredStitch::fence);
    return outstanding;
}

void Pool::releaseIdle() {
    recall(true);
    releaseUnused();
}

void Pool::releaseUnused() {
    {
        const std::scoped_lock lock(growthMutex_);
        unordered_->collect();
        retireStitches(*unordered_, true);
        unmapRetiredStitches();
        std::vector<Span> runs;
        {
            const Lane::Guard guard(unordered_->lock);
            for (Block* hole : unordered_->arena.holes()) {
                for (const Span run : pages_.releasable(*hole)) { // In order, and `hole` stays the rest.
                    runs.push_back(unordered_->arena.surrender(hole, run));
                }
            }
        }
        std::ranges::for_each(runs, [this](Span run) { pages_.release(run); });
    }
    unreserveEmptyRanges();
    source_->tidy();
}

void Pool::retireStitches(Lane& lane, bool all) {
    const Lane::Guard guard(lane.lock);
    while (auto stitch = lane.arena.stitches().evict(all)) {
        retired_.push_back({std::move(stitch), {lane.timeline, lane.lastFree}});
    }
}

// The driver unmaps without waiting for kernels, so the fence comes first.
void Pool::unmapRetiredStitches() {
    for (std::size_t i = retired_.size(); i-- > 0;) {
        if (retired_[i].fence.passed()) {
            pages_.unstitch(*retired_[i].stitch);
            std::swap(retired_[i], retired_.back());
            retired_.pop_back();
        }
    }
}

void Pool::unreserveEmptyRanges() noexcept {
    std::vector<Span> ranges;
    {
        const std::scoped_lock lock(growthMutex_);
        ranges = pages_.takeEmptyRanges();
        rangesInFlight_ += ranges.size();
    }
    for (const Span range : ranges) {
        pages_.unreserve(range);
        --rangesInFlight_;
    }
}

void Pool::abandon() {
    {
        const std::scoped_lock lock(growthMutex_);
        for (Lane& lane : lanes_) {
            const std::scoped_lock lostLock(lostMutex_);
            const Lane::Guard guard(lane.lock);
            lane.arena.live().forEach([this](const Block& block) { lost_.insert(block.key); });
            for (auto& stitch : std::move(lane.arena.stitches()).release()) {
                retired_.push_back({std::move(stitch), {}});
            }
            lane.deferred = {};
            lane.otherUsers.clear();
            lane.liveBytes.set(0);
            std::destroy_at(&lane.arena);
            std::construct_at(&lane.arena);
        }
        for (const RetiredStitch& retired : std::exchange(retired_, {})) {
            pages_.unstitch(*retired.stitch);
        }
        pages_.release({0, std::numeric_limits<Address>::max()});
    }
    unreserveEmptyRanges();
}

} // namespace Mila::Dnn::Compute
