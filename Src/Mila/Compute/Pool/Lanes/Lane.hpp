#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Pool/Heap/Slabs.hpp>
#include <Mila/Compute/Pool/Lanes/Commons.hpp>
#include <Mila/Compute/Pool/Lanes/LaneContext.hpp>

#include <functional>
#include <map>
#include <optional>
#include <unordered_map>

namespace Mila::Dnn::Compute::Detail {

class Partition;

/// One timeline's part of a pool: its live blocks, and the memory that it keeps for itself.
///
/// Work on that timeline may use a free block of the lane's arena at once. Anyone else must first follow `freeFence`.
/// Public calls take the lane's lock. A lane is reused after it has retired, and lives as long as its pool, so a stale
/// pointer to one is safe to lock.
class alignas(64) Lane final : public Space {
public:
    enum class Kind : std::uint8_t {
        ordinary,
        streamless, ///< Its timeline is all work together.
        orphans ///< It holds the blocks that have outlived their lanes, and makes none.
    };

    struct Request {
        std::size_t bytes = 0;
        std::size_t size = 0; ///< Rounded, with room to align.
        std::size_t alignment = 0; ///< Zero where the pool's own is enough.
        std::size_t alignedSize = 0;
        bool forSlab = false; ///< `size` is that of a slab, in which the block gets a slot.
    };

    struct Free {
        Address key = 0;
        std::size_t bytes = 0;
        Timeline* timeline = nullptr; ///< Its work comes first, if there is one.
        bool afterOwn = true; ///< So does that of the block's own timeline.
        std::optional<std::size_t> otherSize{}; ///< Set if the block was found, but is not of that size.
    };

    explicit Lane(LaneContext& context) : pool(context.pool), deferred_(context.backlog), context_(&context) {}

    /// Serves a request without asking any timeline. Null if it cannot, or `allowed()` says no.
    template <class Allowed>
    [[MILA_COMPUTE_INLINE]] void* tryAllocate(std::size_t bytes, std::size_t size, const Timeline& timeline,
                                              Allowed allowed) {
        const Guard guard(lock);
        if (timeline_.get() != &timeline || deferred_.bytes() > collectAbove_) [[unlikely]] {
            return nullptr;
        }
        Block* block = takeQuickly(size);
        if (block == nullptr) [[unlikely]] {
            return deferred_.empty() && allowed() ? search({bytes, size}, Arena::Effort::quick) : nullptr;
        }
        live_.prefetch(block->key);
        if (!allowed()) [[unlikely]] {
            arena_->give(block);
            return nullptr;
        }
        block->freedAt = lastFree_;
        return makeLive(block, bytes);
    }

    /// Frees a block that only this lane's timeline has used. False if it is any other, or `allowed()` says no.
    template <class Allowed>
    [[MILA_COMPUTE_INLINE]] bool tryFree(Address key, std::size_t bytes, Timeline& timeline, Allowed allowed) noexcept {
        const Guard guard(lock);
        Block** link = live_.find(key);
        Block* block = *link;
        if (block == nullptr || !hasSize(block->requested, bytes) || block->usedElsewhere ||
            timeline_.get() != &timeline) [[unlikely]] {
            return false;
        }
        if (!block->onLoan) [[likely]] { // The commons' lock guards a loan's neighbours.
            prefetchToWrite(block->before);
            prefetchToWrite(block->after);
        }
        if (!allowed()) [[unlikely]] {
            return false;
        }
        endLife(link);
        if (inOrder_ && !block->onLoan && block->stitch == nullptr) [[likely]] {
            lastFree_ = timeline.now();
            arena_->heap().give(block);
        } else {
            releaseAfterUsers(block, &timeline, true);
        }
        return true;
    }

    /// The same two for a block in a slab.
    [[MILA_COMPUTE_INLINE]] void* tryAllocateTiny(std::size_t bytes, const Timeline& timeline) noexcept {
        const Guard guard(lock);
        return timeline_.get() == &timeline ? takeSlot(bytes) : nullptr;
    }

    [[MILA_COMPUTE_INLINE]] bool tryFreeTiny(Address key, std::size_t bytes) noexcept {
        const Guard guard(lock);
        const Slabs::Slot slot = slabs_.find(key);
        return slot.slab != nullptr && slot.requested() == bytes && (freeSlot(slot), true);
    }

    /// Keeps the lane from retiring until `leave`. False if it is no longer that timeline's.
    [[nodiscard]] bool enter(const Timeline& timeline) noexcept;
    void leave() noexcept { --callers_; }

    /// The same for the lane of a live block that is not in a slab. Null if it has none there.
    [[nodiscard]] Block* enterAt(Address key) noexcept;

    /// From its own memory, or else from the commons. Null if neither has room.
    void* allocate(const Request& request, Arena::Effort effort);

    /// The block at that address, as it was there before. Null unless that memory is free for this lane.
    void* allocateAt(Address key, const Request& request);

    /// Makes a used block live: one of its own arena, or if `loan` one of the commons'.
    void* adopt(Block* block, const Request& request, bool loan);

    /// Makes an extensible block live, with no bytes.
    void* adopt(Extensible& block);

    /// Gives such a block `bytes`, for which it has pages.
    void noteResize(Extensible& block, std::size_t bytes) noexcept;

    /// All that is queued now and may touch a live block.
    [[nodiscard]] std::vector<Fence> workOn(const Block& block);

    /// False if the block is not live here.
    bool free(Free& call) noexcept;

    /// Makes the block's free wait for `user` too. `earlierWork` is then what `user` has yet to wait for before it
    /// touches the block. False if that is not live here.
    bool recordUse(Address key, Timeline& user, std::optional<Fence>& earlierWork);

    /// Asks about the deferred frees, and releases the blocks that need wait no longer. True if work is pending.
    bool collect();

    /// Sends calls to the slow path, and so to `collect`, once so many more bytes are deferred.
    void collectAfter(std::size_t bytes) noexcept;

    /// Gives the commons its largest holes of at least `least`, until they make up `bytes`. Returns their sum.
    std::size_t giveUp(std::size_t least, std::size_t bytes);

    /// Gives up every hole of at least `least`, every one that may merge with another lane's, and its empty slabs.
    /// Returns their sum.
    std::size_t giveUpAll(std::size_t least);

    /// Keeps all of the commons' free memory that could go into a stitch for `size`.
    void keepForStitch(std::size_t size, std::size_t granularity);

    /// Gives the lane to a timeline.
    void open(Timeline& timeline, Kind kind, Partition& partition, Commons& commons);

    /// Passes its memory to the commons and its blocks to `orphans`, if it is idle. Then it can be opened anew. A lane
    /// of orphans passes on its whole commons.
    [[nodiscard]] bool retire(Lane& orphans);

    /// Forgets all blocks and memory, and adds its stitches to `removed`.
    void clear(Stitches& removed) noexcept;

    /// What must pass before its free memory is safe for others.
    [[nodiscard]] Fence freeFence() noexcept;

    /// What its deferred frees wait for: each timeline's last fence, or its first.
    [[nodiscard]] std::vector<Fence> deferredFences(bool first = false);
    [[nodiscard]] std::size_t deferredBytes() noexcept;

    /// `visit(pointer, bytes, timeline)` must not call the pool.
    void forEachLive(const std::function<void(void*, std::size_t, const Timeline&)>& visit);

    /// Where the memory of a block lies in its arena. Empty if it is not live here.
    [[nodiscard]] std::vector<Span> piecesAt(Address key);

    void shrinkRecords() noexcept;
    [[nodiscard]] std::size_t metadataBytes() noexcept;

    /// Throws `std::logic_error` if an invariant is broken. Returns the bytes that it has on loan.
    std::size_t validate();

    // These take no lock. The first three hold between `enter` and `leave`.
    [[nodiscard]] Partition& partition() const noexcept { return *partition_; }
    [[nodiscard]] Kind kind() const noexcept { return kind_; }
    [[nodiscard]] const Timeline* follower() const noexcept MILA_UNCHECKED_LOCKS {
        return inOrder_ && kind_ != Kind::orphans ? timeline_.get() : nullptr;
    }
    [[nodiscard]] bool hasCallers() const noexcept { return callers_ != 0; }
    [[nodiscard]] bool usedByThisThread() const noexcept { return lastCaller_ == thisThread(); }
    [[nodiscard]] std::size_t allocations() const noexcept { return account_.allocations.get(); }
    [[nodiscard]] std::size_t borrowedBytes() const noexcept { return borrowedBytes_.get(); }
    [[nodiscard]] Usage::Account& account() noexcept { return account_; }

    /// About how much of its own memory is free or deferred.
    [[nodiscard]] std::size_t spareBytes() const noexcept {
        const std::size_t live = account_.liveBytes.get();
        return beyond(bytes() + borrowedBytes_.get(), live);
    }

    /// In a forked child.
    void forgetOtherThreads() noexcept { callers_ = 0; }

    const Pool* const pool;

private:
    struct FormerLane {
        std::shared_ptr<Timeline> timeline;
        std::size_t blocks = 0;
    };

    static bool hasSize(std::size_t requested, std::size_t bytes) noexcept {
        return requested == bytes || bytes == unknownSize;
    }

    [[nodiscard]] bool borrows(std::size_t size) const noexcept { return commons_->lends(size) && !keepsLayout(); }

    [[MILA_COMPUTE_INLINE]] Block* takeQuickly(std::size_t size) MILA_REQUIRES(lock) {
        return arena_ && commons_->allowsOwnHoles(size) ? arena_->takeQuickly(size) : nullptr;
    }

    [[MILA_COMPUTE_INLINE]] void* makeLive(Block* block, std::size_t bytes) noexcept MILA_REQUIRES(lock) {
        block->requested = bytes;
        live_.insert(block);
        account_.liveBytes.add(bytes);
        account_.allocations.add(1);
        return toPointer(block->key);
    }

    [[MILA_COMPUTE_INLINE]] Block* endLife(Block** link) noexcept MILA_REQUIRES(lock) {
        Block* block = live_.erase(link);
        account_.liveBytes.subtract(block->requested);
        account_.frees.add(1);
        return block;
    }

    [[MILA_COMPUTE_INLINE]] void* takeSlot(std::size_t bytes) noexcept MILA_REQUIRES(lock) {
        const Address slot = slabs_.take(bytes);
        if (slot != 0) [[likely]] {
            account_.liveBytes.add(bytes);
            account_.allocations.add(1);
        }
        return toPointer(slot);
    }

    [[MILA_COMPUTE_INLINE]] void freeSlot(Slabs::Slot slot) noexcept MILA_REQUIRES(lock) {
        account_.liveBytes.subtract(slot.requested());
        account_.frees.add(1);
        if (Block* unused = slabs_.give(slot, kind_ != Kind::orphans)) [[unlikely]] {
            release(unused);
        }
    }

    // LaneAllocation.cpp
    void* search(const Request& request, Arena::Effort effort) MILA_REQUIRES(lock);
    void* searchCommons(const Request& request, Arena::Effort effort) MILA_REQUIRES(lock);
    void* finishOwn(Block* block, const Request& request) MILA_REQUIRES(lock);
    void* finish(Block* block, const Request& request) MILA_REQUIRES(lock);
    void tellAllocations() noexcept MILA_REQUIRES(lock, commons_->lock);
    Block* borrow(Block* block, const Request& request) MILA_REQUIRES(lock, commons_->lock);
    Block* keep(const Run& run) MILA_REQUIRES(lock, commons_->lock);

    // LaneFrees.cpp
    FormerLane* formerLaneOf(const Block& block) noexcept MILA_REQUIRES(lock);
    [[nodiscard]] Timeline& timelineOf(const Block& block) noexcept MILA_REQUIRES(lock);
    void releaseAfterUsers(Block* block, Timeline* freeing, bool afterOwn) noexcept MILA_REQUIRES(lock);
    void noteWaits(Block* block, Timeline* freeing, bool afterOwn) MILA_REQUIRES(lock);
    bool returnAtOnce(Block* block, Timeline* freeing) noexcept MILA_REQUIRES(lock);
    bool endLoan(Block* block, BusySpans::Work other) noexcept MILA_REQUIRES(lock);
    void release(Block* block) noexcept MILA_REQUIRES(lock);
    void park(Block* block, Timeline* freeing) noexcept MILA_REQUIRES(lock);

    // Lane.cpp
    void makeLoans(Lane& orphans) MILA_REQUIRES(lock, orphans.lock);
    void releaseEmptySlabs() noexcept MILA_REQUIRES(lock);
    std::uint64_t noteFormerLane(const std::shared_ptr<Timeline>& timeline) MILA_REQUIRES(lock);
    template <class Visitor> void forEachUsedBlock(Visitor visit) MILA_REQUIRES(lock);

    std::shared_ptr<Timeline> timeline_ MILA_GUARDED_BY(lock); ///< Null while it is retired.
    Timeline::Ticket lastFree_ MILA_GUARDED_BY(lock) = 0;
    std::size_t collectAbove_ MILA_GUARDED_BY(lock) = unbounded;
    bool inOrder_ = false; ///< If not, a freed block also waits for the lane's own timeline.
    Kind kind_ = Kind::ordinary;
    Commons* commons_ = nullptr;
    Usage::Account account_;
    DeferredFrees deferred_ MILA_GUARDED_BY(lock);
    BlockTable live_ MILA_GUARDED_BY(lock);
    Slabs slabs_ MILA_GUARDED_BY(lock);

    LaneContext* context_;
    Partition* partition_ = nullptr;
    Counter borrowedBytes_;
    std::size_t allocationsTold_ MILA_GUARDED_BY(lock) = 0; ///< Those that the sharing policy knows of.
    std::unordered_map<const Block*, std::vector<std::shared_ptr<Timeline>>> otherUsers_ MILA_GUARDED_BY(lock);
    Block* parked_ MILA_GUARDED_BY(lock) = nullptr; ///< Freed blocks whose waits the host had no memory to note.

    std::map<std::uint64_t, FormerLane> formerLanes_ MILA_GUARDED_BY(lock); ///< Those that may have work left.

    std::size_t formerLanesAfterPruning_ MILA_GUARDED_BY(lock) = 0;

    std::atomic<int> callers_{0};
    std::atomic<const void*> lastCaller_{nullptr};
};

} // namespace Mila::Dnn::Compute::Detail
