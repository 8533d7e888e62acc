// A lane's life: opening, retiring, and checking itself.
#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/PairGuard.hpp>
#include <Mila/Compute/Pool/Lanes/Lane.hpp>

#include <set>

namespace Mila::Dnn::Compute::Detail {

void Lane::open(Timeline& timeline, Kind kind, Partition& partition, Commons& commons) {
    const Guard guard(lock);
    assert(!timeline_ && !arena_ && live_.size() == 0);
    context_->usage.open(account_);
    timeline_ = timeline.shared_from_this();
    kind_ = kind;
    keepsLayout_ = timeline.keepsLayout();
    inOrder_ = context_->inOrder && kind != Kind::streamless;
    partition_ = &partition;
    commons_ = &commons;
    lastFree_ = allocationsTold_ = 0;
}

bool Lane::enter(const Timeline& timeline) noexcept {
    const Guard guard(lock);
    if (timeline_.get() != &timeline) {
        return false;
    }
    ++callers_;
    lastCaller_.store(thisThread(), std::memory_order_relaxed);
    return true;
}

Block* Lane::enterAt(Address key) noexcept {
    const Guard guard(lock);
    Block* block = *live_.find(key);
    callers_ += block != nullptr ? 1 : 0;
    return block;
}

/// A deferred block comes once for each of its waits.
template <class Visitor> void Lane::forEachUsedBlock(Visitor visit) {
    live_.forEach([&](Block& block) { visit(&block); });
    slabs_.blocks().forEach([&](Block& block) { visit(&block); });
    deferred_.forEach(visit);
}

void Lane::releaseEmptySlabs() noexcept {
    while (Block* block = slabs_.removeEmpty()) {
        release(block);
    }
}

// A timeline that has ended is of no more interest, unless it is a graph's, whose stream goes on.
std::uint64_t Lane::noteFormerLane(const std::shared_ptr<Timeline>& timeline) {
    const auto over = [](const Timeline& former) { return former.ended() && former.continues() == nullptr; };
    if (formerLanes_.size() > 2 * formerLanesAfterPruning_) {
        std::erase_if(formerLanes_,
                      [&](const auto& entry) { return entry.second.blocks == 0 || over(*entry.second.timeline); });
        formerLanesAfterPruning_ = formerLanes_.size();
    }
    if (over(*timeline)) {
        return 0;
    }
    return formerLanes_.emplace(Timeline::uniqueNumber(), FormerLane{timeline}).first->first;
}

/// Its arena joins the commons, so that all its blocks are loans. If it throws, nothing has moved.
void Lane::makeLoans(Lane& orphans) {
    const bool leavesBlocks = live_.size() != 0 || !deferred_.empty() || slabs_.blocks().size() != 0;
    const std::uint64_t number = leavesBlocks ? orphans.noteFormerLane(timeline_) : 0;
    if (arena_) {
        commons_->absorb(*arena_, {timeline_.get(), lastFree_});
    }
    std::size_t blocks = 0;
    borrowedBytes_.set(0);
    forEachUsedBlock([](Block* block) { block->formerLane = unknownSize; });
    forEachUsedBlock([&](Block* block) {
        if (std::exchange(block->formerLane, number) != number) {
            block->onLoan = true;
            borrowedBytes_.add(block->requested);
            ++blocks;
        }
    });
    if (number != 0) {
        orphans.formerLanes_.at(number).blocks = blocks;
    }
}

bool Lane::retire(Lane& orphans) {
    const PairGuard guard(lock, orphans.lock);
    if (callers_ != 0 || (releaseEmptySlabs(), parked_ != nullptr)) {
        return false;
    }
    if (!otherUsers_.empty()) {
        orphans.otherUsers_.reserve(std::bit_ceil(orphans.otherUsers_.size() + otherUsers_.size()));
    }
    kind_ == Kind::orphans ? orphans.commons_->absorb(*commons_) : makeLoans(orphans);

    live_.drain([&orphans](Block* block) MILA_UNCHECKED_LOCKS { orphans.live_.insert(block); });
    orphans.formerLanes_.merge(formerLanes_);
    orphans.borrowedBytes_.add(borrowedBytes());
    orphans.slabs_.absorb(slabs_);
    orphans.deferred_.absorb(deferred_);
    orphans.otherUsers_.merge(otherUsers_);
    context_->usage.close(account_, orphans.account_);

    Stitches none;
    dropArena(none);
    live_.shrink();
    slabs_.blocks().shrink();
    borrowedBytes_.set(0);
    timeline_->lanes().forget(this);
    timeline_.reset();
    return true;
}

void Lane::clear(Stitches& removed) noexcept {
    const Guard guard(lock);
    deferred_.clear();
    live_.drain([](Block* /*block*/) {});
    std::destroy_at(&slabs_);
    std::construct_at(&slabs_);
    otherUsers_.clear();
    formerLanes_.clear();
    parked_ = nullptr;
    account_.liveBytes.set(0);
    account_.frees.set(allocations());
    borrowedBytes_.set(0);
    dropArena(removed);
}

void Lane::forEachLive(const std::function<void(void*, std::size_t, const Timeline&)>& visit) {
    const Guard guard(lock);
    live_.forEach([&](const Block& block)
                      MILA_UNCHECKED_LOCKS { visit(toPointer(block.key), block.requested, timelineOf(block)); });
    slabs_.forEachLive([&](Address key, std::size_t bytes)
                           MILA_UNCHECKED_LOCKS { visit(toPointer(key), bytes, *timeline_); });
}

std::vector<Span> Lane::piecesAt(Address key) {
    std::vector<Span> pieces;
    const Guard guard(lock);
    if (Block* block = *live_.find(key)) {
        forEachPiece(block, [&](const Block* piece) { pieces.push_back(*piece); });
    }
    return pieces;
}

void Lane::shrinkRecords() noexcept {
    const Guard guard(lock);
    live_.shrink();
    slabs_.blocks().shrink();
    deferred_.shrink();
    if (otherUsers_.empty()) {
        otherUsers_ = decltype(otherUsers_)();
    }
    if (arena_) {
        arena_->shrinkRecords();
    }
}

std::size_t Lane::metadataBytes() noexcept {
    const Guard guard(lock);
    return sizeof(Lane) + live_.bytes() + slabs_.bytes() + (arena_ ? arena_->metadataBytes() : 0);
}

std::size_t Lane::validate() {
    const Guard guard(lock);
    std::set<Block*> used;
    forEachUsedBlock([&](Block* block) { used.insert(block); });
    for (Block* block = parked_; block != nullptr; block = block->next) {
        used.insert(block);
    }
    std::size_t own = 0;
    std::size_t borrowed = 0;
    for (Block* block : used) {
        ensure(!block->free && block->usedElsewhere == otherUsers_.contains(block),
               "a lane's blocks are used, by those on their lists");
        if (!block->extensible) {
            forEachPiece(block, [&](const Block* piece) { (block->onLoan ? borrowed : own) += piece->size; });
        }
    }
    std::size_t live = 0;
    live_.forEach([&](const Block& block) { live += block.requested; });
    slabs_.forEachLive([&](Address /*key*/, std::size_t bytes) { live += bytes; });
    ensure(live == account_.liveBytes.get(), "a lane counts its live bytes");
    ensure(own == (arena_ ? arena_->validate() : 0), "what a lane's arena uses is live or deferred");
    ensure(bytes() == (arena_ ? arena_->heap().bytes() : 0), "a lane counts its memory");
    return borrowed;
}

} // namespace Mila::Dnn::Compute::Detail
