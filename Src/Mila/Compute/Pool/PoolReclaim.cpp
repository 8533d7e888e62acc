// How a pool gives memory back: on request, when memory runs out, and when the source has lost it.
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/Pool.hpp>
#include <Mila/Compute/Pool/Recorder.hpp>

#include <chrono>

namespace Mila::Dnn::Compute {
namespace {

using namespace Detail;
using namespace std::chrono_literals;

/// Waits until a fence passes, and drops it. False if none is left that can.
bool awaitAny(std::vector<Fence>& fences, Timeline& everything) {
    bool finished = false;
    for (auto pause = 10us; !fences.empty(); pause = std::min(pause * 2, 1000us)) {
        bool passed = false;
        bool pending = false;
        std::erase_if(fences, [&](const Fence& fence) {
            const auto progress = fence.poll();
            passed = passed || progress == Timeline::Progress::reached;
            pending = pending || progress == Timeline::Progress::pending;
            return progress != Timeline::Progress::pending && (progress != Timeline::Progress::unfenced || finished);
        });
        if (passed) {
            return true;
        }
        if (pending) {
            std::this_thread::sleep_for(pause);
        } else if (!fences.empty()) {
            everything.finish();
            finished = true;
        }
    }
    return false;
}

/// Whether a graph keeps freed memory.
bool anyBlocked(const LaneSet& lanes) {
    std::vector<Fence> fences;
    for (Lane& lane : lanes) {
        if (lane.spareBytes() != 0) {
            fences.push_back(lane.freeFence());
            std::ranges::copy(lane.deferredFences(), std::back_inserter(fences));
        }
    }
    return std::ranges::count(fences, Timeline::Progress::blocked, &Fence::poll) != 0;
}

} // namespace

void Pool::trim() {
    streamsOverlap_ = backlogHurts_ = false;
    {
        const std::scoped_lock lock(growthMutex_);
        largestSegment_ = 0;
    }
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

bool Pool::reclaim(const std::function<bool()>& enough) {
    // The first round frees the deferred blocks into their lanes, and the second recalls them from there.
    const auto inTwoRounds = [&] {
        for (int round = 0; round < 2; ++round) {
            auto fences = recallAll(false);
            do {
                if (enough()) {
                    return true;
                }
            } while (awaitAny(fences, *everything_));
        }
        return false;
    };
    const bool graphsMayEnd = anyBlocked(lanes_);
    if (inTwoRounds()) {
        return true;
    }
    if (!graphsMayEnd) {
        return false;
    }
    everything_->finish();
    std::this_thread::sleep_for(5ms); // CUDA reports a graph's end from a thread of its own, after its last launch.
    return inTwoRounds();
}

// Moves a lane's holes to the unordered lane, where they merge once their work has ended. A busy
// lane is always freeing more, so waiting first and taking them afterwards might never end.
void Pool::recall(Lane& lane, bool onlyReady) {
    const std::scoped_lock lock(growthMutex_);
    lane.collect();
    const Fence fence = lane.freeFence();
    const auto progress = fence.poll();
    if (progress == Timeline::Progress::blocked || (onlyReady && progress != Timeline::Progress::reached)) {
        return;
    }
    retireStitches(lane, 0);
    if (&lane == unordered_) {
        return;
    }
    const LanePairGuard guard(lane, *unordered_);
    for (Block* hole : lane.arena.holes()) {
        unordered_->keptFor.reset();
        unordered_->arena.heap().reserveRecords(ExtentHeap::recordsToMove);
        unordered_->receiveAfter(lane.arena.heap().remove(hole, *hole), {lane.timeline, lane.lastFree});
    }
}

std::vector<Fence> Pool::recallAll(bool onlyReady) {
    for (Lane& lane : lanes_) {
        recall(lane, onlyReady);
    }
    std::vector<Fence> outstanding;
    for (Lane& lane : lanes_) {
        std::ranges::copy(lane.deferredFences(), std::back_inserter(outstanding));
    }
    const std::scoped_lock lock(growthMutex_);
    std::ranges::transform(retired_, std::back_inserter(outstanding), &RetiredStitch::fence);
    return outstanding;
}

void Pool::releaseIdle() {
    recallAll(true);
    releaseUnused();
}

void Pool::releaseUnused() {
    {
        const std::scoped_lock lock(growthMutex_);
        unordered_->collect();
        retireStitches(*unordered_, 0);
        unmapRetiredStitches();
        std::vector<Span> runs;
        const ScopeExit releaseRuns([&] { std::ranges::for_each(runs, [this](Span run) { pages_.release(run); }); });
        const Lane::Guard guard(unordered_->lock);
        for (Block* hole : unordered_->arena.holes()) {
            // The runs come in order of address, and after each the record `hole` is what lies beyond it.
            for (const Span run : pages_.releasable(*hole)) {
                runs.reserve(std::bit_ceil(runs.size() + 1));
                runs.push_back(unordered_->arena.heap().remove(hole, run));
            }
        }
    }
    unreserveEmptyRanges();
    source_->tidy();
}

void Pool::retireStitches(Lane& lane, std::size_t keptBytes) {
    const Lane::Guard guard(lane.lock);
    for (;;) {
        retired_.reserve(std::bit_ceil(retired_.size() + 1));
        auto stitch = lane.arena.stitches().evict(keptBytes);
        if (!stitch) {
            return;
        }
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
    std::unique_lock lock(growthMutex_);
    while (const auto range = pages_.takeEmptyRange()) {
        ++rangesInFlight_;
        lock.unlock();
        pages_.unreserve(*range);
        --rangesInFlight_;
        lock.lock();
    }
}

void Pool::abandon() {
    for (Lane& lane : lanes_) {
        const std::scoped_lock lock(lostMutex_);
        const Lane::Guard guard(lane.lock);
        lane.arena.live().forEach([this](const Block& block) { lost_.insert(block.key); });
    }
    releaseAll();
}

void Pool::releaseAll() noexcept {
    {
        const std::scoped_lock lock(growthMutex_);
        for (Lane& lane : lanes_) {
            std::vector<std::unique_ptr<Stitch>> stitches;
            {
                const Lane::Guard guard(lane.lock);
                lane.arena.live().forEach([&](const Block& block) {
                    processWide<Recorder>().freed(name_, toPointer(block.key), *lane.timeline);
                });
                stitches = std::move(lane.arena.stitches()).release();
                lane.clear();
            }
            std::ranges::for_each(stitches, [this](const auto& stitch) { pages_.unstitch(*stitch); });
        }
        for (const RetiredStitch& retired : std::exchange(retired_, {})) {
            pages_.unstitch(*retired.stitch);
        }
        pages_.release({0, std::numeric_limits<Address>::max()});
    }
    unreserveEmptyRanges();
}

} // namespace Mila::Dnn::Compute
