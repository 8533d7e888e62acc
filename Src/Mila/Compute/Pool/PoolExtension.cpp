// Blocks that grow in place. Each has a range to itself; once freed, its pages serve like any others.
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/Pool.hpp>
#include <Mila/Compute/Pool/Recorder.hpp>

namespace Mila::Dnn::Compute {

using namespace Detail;

// These blocks take only new pages, so the old ones must go. A busy lane is never idle, and its own go with a fence.
void* Pool::withRoom(Lane& lane, std::size_t bytes, const std::function<void*()>& attempt) {
    if (constexpr std::size_t share = 32; bloated(bytes, share)) {
        recall(lane, false);
        releaseIdle();
    }
    return serveUnderPressure(bytes, [&]() -> void* {
        const ScopeExit atEnd([this] { unreserveEmptyRanges(); });
        try {
            const std::scoped_lock lock(growthMutex_);
            return attempt();
        } catch (const std::bad_alloc&) {
            return nullptr;
        }
    });
}

void* Pool::allocateExtensible(std::size_t bytes, std::size_t capacity, Timeline& timeline, bool mayWait) {
    if (!canExtend()) {
        throw std::logic_error("blocks in " + name_ + " cannot grow in place");
    }
    if (bytes > capacity_) {
        throwOutOfMemory(bytes);
    }
    const Visit visit(*this, timeline);
    Lane& lane = visit.lane;
    collect({lane, bytes, 1, bytes, mayWait});
    const auto pagesFor = [this](std::size_t size) {
        return roundUp(std::clamp<std::size_t>(size, 1, capacity_), source_->shape().granularity);
    };
    void* pointer = withRoom(lane, bytes, [&] {
        checkLimit(pagesFor(bytes));
        const auto range = pages_.reserve(pagesFor(std::max(bytes, capacity)));
        std::weak_ptr<Range> target = range;
        const Extent extent = pages_.grow(target, pagesFor(bytes), bytes);
        ScopeExit rollback([&] { pages_.release(extent); });
        const Lane::Guard guard(lane.lock);
        Block* block = lane.arena.receiveInUse(extent, 1);
        rollback.cancel();
        return lane.admit(block, bytes);
    });
    watchPeak(lane);
    processWide<Recorder>().allocated(name_, pointer, bytes, timeline);
    return pointer;
}

void Pool::extend(void* pointer, std::size_t bytes) {
    Lane* lane = nullptr;
    Block* block = nullptr;
    if (!lanes_.withBlock(toAddress(pointer), nullptr,
                          [&](Lane& home, Block** link) { lane = &home, block = *link; })) {
        throwNotLive(pointer);
    }
    if (bytes <= block->requested) {
        return;
    }
    if (bytes > capacity_) {
        throwOutOfMemory(bytes);
    }
    if (bytes > block->size) {
        withRoom(*lane, bytes - block->requested, [&] {
            const std::size_t more = roundUp(bytes, source_->shape().granularity) - block->size;
            const auto range = pages_.rangeOf(block->address);
            if (range->address != block->key || range->top != block->end() || range->end() - range->top < more) {
                throw std::length_error("this block cannot be extended so far");
            }
            checkLimit(more);
            std::weak_ptr<Range> target = range;
            const Extent extent = pages_.grow(target, more, bytes);
            ScopeExit rollback([&] { pages_.release(extent); });
            const Lane::Guard guard(lane->lock);
            lane->arena.heap().add(extent);
            rollback.cancel();
            lane->arena.heap().absorbNext(block);
            return pointer;
        });
    }
    {
        const Lane::Guard guard(lane->lock);
        lane->liveBytes.add(bytes - std::exchange(block->requested, bytes));
        processWide<Recorder>().freed(name_, pointer, *lane->timeline);
        processWide<Recorder>().allocated(name_, pointer, bytes, *lane->timeline);
    }
    watchPeak(*lane);
}

} // namespace Mila::Dnn::Compute
