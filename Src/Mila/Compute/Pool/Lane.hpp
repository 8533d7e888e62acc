#pragma once

#include <Mila/Compute/Platform/BiasedLock.hpp>
#include <Mila/Compute/Pool/Arena.hpp>
#include <Mila/Compute/Pool/DeferredFrees.hpp>
#include <Mila/Compute/Pool/Patience.hpp>

#include <optional>
#include <unordered_map>

namespace Mila::Dnn::Compute {
class Pool;

namespace Detail {

struct Range;

/// One timeline's share of a pool.
///
/// Work on that timeline may use a free block of the arena at once. Anyone else must first see
/// `lastFree` reached. With the lock held, no call is made that the driver could hold up. Calls need the lock, unless
/// they say otherwise.
///
/// When its timeline has closed, a lane may pass to another. That starts a new *tenure*. Blocks that are still live
/// from an earlier tenure are *inherited*, and their frees wait for the timeline that they were made on.
class alignas(64) Lane {
public:
    using Guard = BiasedLock::Guard;

    enum class Kind : std::uint8_t { inOrder, afterCompletion, streamless };

    Lane(const Pool* owner, std::shared_ptr<Timeline> served, Kind kind, Timeline& everything)
        : pool(owner), inOrder(kind == Kind::inOrder), streamless(kind == Kind::streamless),
          timeline(std::move(served)), deferred(everything), everything_(&everything) {}

    /// Null if the arena has no room, or it is time to collect. Holes come first, since they never depend on deferred
    /// frees.
    [[gnu::always_inline]] Block* take(std::size_t size, bool despiteDeferred) {
        if (!despiteDeferred && deferred.bytes() > collectAbove) [[unlikely]] {
            return nullptr;
        }
        Block* block = arena.takeHole(size);
        if (block == nullptr && (despiteDeferred || deferred.empty())) {
            block = arena.takeElsewhere(size, liveBytes.get() + deferred.bytes());
        }
        return block;
    }

    /// Makes a taken block live.
    [[gnu::always_inline]] void* admit(Block* block, std::size_t requested) noexcept {
        block->requested = requested;
        block->freedAt = lastFree;
        block->tenure = tenure;
        arena.live().insert(block);
        liveBytes.add(requested);
        allocations.add(1);
        return toPointer(block->key);
    }

    /// Ends the life of the block that `link` points at.
    [[gnu::always_inline]] Block* dismiss(Block** link) noexcept {
        Block* block = arena.live().erase(link);
        liveBytes.subtract(block->requested);
        return block;
    }

    /// Frees a dismissed block after the work now queued on its other users, on `freeing` if any, and if `afterOwn` on
    /// its own timeline.
    void free(Block* block, Timeline* freeing, bool afterOwn = true) noexcept;

    /// Adds memory that is free once the fence has passed. Needs three spare records.
    void receiveAfter(Extent extent, const Fence& fence) noexcept;

    /// Makes a live block's free wait for `user` too. Returns what `user` has yet to wait for before it touches it.
    std::optional<Fence> share(Block* block, Timeline& user);

    /// Passes the lane from `closed` to `heir`, unless it is in use or work may still touch its free blocks.
    bool passOn(const Timeline& closed, Timeline& heir);

    /// Forgets all blocks and memory. The stitches must have been taken out.
    void clear() noexcept;

    /// Releases the deferred blocks whose work has ended. Takes the lock itself.
    void collect();

    /// The last fence of each timeline that a deferred block waits for. Takes the lock itself.
    std::vector<Fence> deferredFences() {
        const Guard guard(lock);
        return deferred.fences();
    }

    /// What must pass before the free blocks may leave. Takes the lock itself.
    Fence freeFence() {
        const Guard guard(lock);
        return {timeline, lastFree};
    }

    /// About how much is free or deferred. It takes no lock.
    [[nodiscard]] std::size_t spareBytes() noexcept {
        const std::size_t live = liveBytes.get();
        return std::max(arena.heap().bytes(), live) - live;
    }

    const Pool* const pool;
    const bool inOrder; ///< If not, a freed block also waits for the lane's own timeline.
    const bool streamless; ///< Its timeline is all work together.
    std::uint32_t tenure = 0;
    Lane* nextInPool = nullptr;

    BiasedLock lock;
    std::shared_ptr<Timeline> timeline; ///< From here to `arena`, the lock guards all writes.
    Timeline::Ticket lastFree = 0;
    Counter liveBytes;
    Counter allocations;
    std::size_t collectAbove = std::numeric_limits<std::size_t>::max();
    DeferredFrees deferred;
    Arena arena;

    Counter allowance; ///< How high `liveBytes` can go without a new peak in the pool.
    std::uint64_t lastShareAsked = 0; ///< This and the next are guarded by the lane set's mutex.
    std::size_t liveAtShare = 0;
    Counter mostNeeded; ///< The most that it has had live when it needed more room.
    std::size_t seat = 0; ///< For a lane without a stream: whose it is.
    std::weak_ptr<Range> growsInto; ///< This and the next two are guarded by the pool's growth mutex.
    std::size_t allocationsWhenIdle = 0;
    std::weak_ptr<void>
        keptFor; ///< The thread that last needed room, while that lives and the lane holds only its own memory.
    Patience patience;
    std::atomic<int> threadsInNeed{0}; ///< While there are any, the lane keeps its timeline.
    std::atomic<const void*> lastThreadInNeed{nullptr};

private:
    struct Predecessor {
        std::shared_ptr<Timeline> timeline;
        std::size_t blocks = 0;
    };

    void noteWaits(Block* block, Timeline* freeing, bool afterOwn);
    void park(Block* block, Timeline* freeing) noexcept;
    void release(Block* block) noexcept;

    Timeline* everything_;
    Timeline::Ticket lastDeferred_ = 0; ///< The latest `freedAt` of a block that has yet to be released.
    std::unordered_map<const Block*, std::vector<std::shared_ptr<Timeline>>> otherUsers_;
    std::unordered_map<std::uint32_t, Predecessor> predecessors_; ///< By tenure; only those with work left.
    std::size_t inherited_ = 0;
    Block* parked_ = nullptr; ///< Dismissed blocks whose waits could not be noted, for lack of host memory.
};

/// Holds two lanes' locks.
class LanePairGuard {
public:
    LanePairGuard(Lane& one, Lane& other)
        : first_(std::min(&one, &other, std::less())->lock), second_(std::max(&one, &other, std::less())->lock) {}

private:
    Lane::Guard first_;
    Lane::Guard second_;
};

} // namespace Detail
} // namespace Mila::Dnn::Compute
