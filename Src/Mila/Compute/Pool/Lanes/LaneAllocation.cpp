// How a lane serves a request, and trades memory with the commons.
#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Pool/Lanes/Lane.hpp>
#include <Mila/Compute/Pool/Recorder.hpp>

#include <ranges>

namespace Mila::Dnn::Compute::Detail {

void* Lane::allocate(const Request& request, Arena::Effort effort) {
    const Guard guard(lock);
    if (void* slot = request.forSlab ? takeSlot(request.bytes) : nullptr) {
        return slot;
    }
    Block* block = takeQuickly(request.size);
    return block != nullptr ? finishOwn(block, request) : search(request, effort);
}

void* Lane::search(const Request& request, Arena::Effort effort) {
    if (arena_ && (!borrows(request.size) || effort == Arena::Effort::exhaustive)) {
        // The quick search of its own holes came before.
        const auto own = effort == Arena::Effort::quick ? Arena::Effort::thorough : effort;
        if (Block* block = arena_->take({request.size, account_.liveBytes.get() + deferred_.bytes(), own})) {
            return finishOwn(block, request);
        }
    }
    return commons_->freeBytes() >= request.size ? searchCommons(request, effort) : nullptr;
}

void* Lane::searchCommons(const Request& request, Arena::Effort effort) {
    const auto filter = commons_->filterFor(follower());
    Block* block = nullptr;
    {
        const Guard guard(commons_->lock);
        if (effort == Arena::Effort::quick && commons_->wantsPolling(follower())) {
            return nullptr;
        }
        const Arena::Search wanted{request.size, commons_->lentBytes(), effort, &filter};
        if (borrows(request.size) || (!arena_ && !keepsLayout() && allocations() < Tuning::loansBeforeHeap)) {
            if (block = commons_->take(wanted, follower()); block == nullptr) {
                return nullptr;
            }
            block = borrow(block, request);
        } else {
            const Run run = commons_->findPiece(wanted, commons_->policy().pieceFor(request.size, bytes()));
            if (run.hole == nullptr) {
                return nullptr;
            }
            Block* hole = keep(run);
            block = arena_->take({{*hole, hole}}, {request.size});
        }
    }
    return block->onLoan ? finish(block, request) : finishOwn(block, request);
}

void* Lane::allocateAt(Address key, const Request& request) {
    const auto takeFrom = [&](Arena& arena, const SpanFilter& filter) {
        const Arena::Search search{request.size, 0, Arena::Effort::exhaustive, &filter};
        const Arena::Fit fit = arena.findAt(key, search);
        return fit ? arena.take(fit, search) : nullptr;
    };
    const Guard guard(lock);
    if (Block* block = arena_ ? takeFrom(*arena_, anySpan) : nullptr) {
        return finishOwn(block, request);
    }
    const Guard shared(commons_->lock);
    Block* block = !keepsLayout() ? takeFrom(commons_->arena(), commons_->filterFor(follower())) : nullptr;
    return block != nullptr ? makeLive(borrow(block, request), request.bytes) : nullptr;
}

void* Lane::adopt(Block* block, const Request& request, bool loan) {
    const Guard guard(lock);
    if (!loan) {
        return finishOwn(block, request);
    }
    {
        const Guard shared(commons_->lock);
        block = borrow(block, request);
    }
    return finish(block, request);
}

void Lane::tellAllocations() noexcept {
    commons_->policy().noteAllocations(allocations() - std::exchange(allocationsTold_, allocations()));
}

Block* Lane::borrow(Block* block, const Request& request) {
    if (request.alignment != 0) {
        block = commons_->arena().align(block, request.alignedSize, request.alignment);
    }
    tellAllocations();
    commons_->lend(block, follower(), {this, thisThread(), context_->usage.peakForEachAccount()});
    borrowedBytes_.add(block->requested = request.forSlab ? request.size : request.bytes);
    lastCaller_.store(thisThread(), std::memory_order_relaxed);
    context_->homes.ofLoan(block->key).store(this, std::memory_order_release);
    return block;
}

Block* Lane::keep(const Run& run) {
    Block* hole = commons_->arena().hand(run, arena());
    Commons::Claim claim;
    commons_->claim(run, follower(), claim);
    lastFree_ = std::max(lastFree_, claim.ticket);
    tellAllocations();
    commons_->recount();
    recount();
    return hole;
}

void* Lane::finishOwn(Block* block, const Request& request) {
    if (request.alignment != 0) {
        block = arena_->align(block, request.alignedSize, request.alignment);
    }
    block->freedAt = lastFree_;
    return finish(block, request);
}

void* Lane::finish(Block* block, const Request& request) {
    if (!request.forSlab) {
        return makeLive(block, request.bytes);
    }
    block->requested = request.size;
    if (void* slot = takeSlot(request.bytes)) { // Another thread has freed one meanwhile.
        release(block);
        return slot;
    }
    try {
        slabs_.add(block, request.bytes);
    } catch (const std::bad_alloc&) {
        release(block);
        throw;
    }
    return takeSlot(request.bytes);
}

void Lane::keepForStitch(std::size_t size, std::size_t granularity) {
    if (commons_->freeBytes() < std::max(granularity, Tuning::leastRecalledBytes)) {
        return;
    }
    const Guard guard(lock);
    const Guard shared(commons_->lock);
    auto runs = commons_->arena().largestRuns(granularity / 2, size, commons_->filterFor(follower()));
    std::ranges::sort(runs, {}, &Run::address); // So that each `hole` is still what lies beyond the runs before.
    for (const Run& run : runs) {
        keep(run);
    }
}

std::size_t Lane::giveUp(std::size_t least, std::size_t bytes) {
    std::size_t given = 0;
    const Guard guard(lock);
    const auto runs = arena_ && !keepsLayout() ? arena_->largestRuns(least, bytes == unbounded ? 0 : bytes, anySpan)
                                               : std::vector<Run>();
    for (const Run& run : runs | std::views::reverse) {
        if (given < bytes && run.size >= least) {
            commons_->receive(*arena_, run, {timeline_.get(), lastFree_});
            given += run.size;
            recount();
        }
    }
    return given;
}

std::size_t Lane::giveUpAll(std::size_t least) {
    const Guard guard(lock);
    releaseEmptySlabs();
    if (!arena_ || keepsLayout()) {
        return 0;
    }
    const std::size_t before = bytes();
    std::vector<Block*> holes;
    arena_->heap().visitLargest([&](Block& hole) {
        if (hole.size >= least || ExtentHeap::atEdge(hole)) {
            holes.push_back(&hole);
        }
        return true;
    });
    for (Block* hole : holes) {
        commons_->receive(*arena_, {*hole, hole}, {timeline_.get(), lastFree_});
        recount();
    }
    return before - bytes();
}

void* Lane::adopt(Extensible& block) {
    const Guard guard(lock);
    context_->homes.ofLoan(block.key).store(this, std::memory_order_release);
    return makeLive(&block, 0);
}

void Lane::noteResize(Extensible& block, std::size_t bytes) noexcept {
    const Guard guard(lock);
    if (bytes == block.requested) {
        return;
    }
    for (Counter* counter : {&account_.liveBytes, &borrowedBytes_}) {
        counter->set(counter->get() - block.requested + bytes);
    }
    block.requested = bytes;
    if (context_->recorded) {
        auto& recorder = processWide<Recorder>();
        recorder.freed(context_->name, toPointer(block.key), timelineOf(block), true);
        recorder.allocated(context_->name, toPointer(block.key), bytes, timelineOf(block));
    }
}

} // namespace Mila::Dnn::Compute::Detail
