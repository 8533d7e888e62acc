#pragma once

#include <Mila/Compute/Pool/Arena.hpp>
#include <Mila/Compute/Pool/BiasedLock.hpp>
#include <Mila/Compute/Pool/DeferredFrees.hpp>
#include <Mila/Compute/Pool/Patience.hpp>

namespace Mila::Dnn::Compute {
class Pool;

namespace Detail {

struct Range;

/// One timeline's share of a pool.
///
/// Work on that timeline may use a free block of the arena at once. Anyone else must first see
/// `lastFree` reached. No driver is ever called with the lock held.
class alignas(64) Lane {
public:
    using Guard = BiasedLock::Guard;

    enum class Kind : std::uint8_t { inOrder, afterCompletion, streamless };

    Lane(const Pool* owner, std::shared_ptr<Timeline> served, Kind kind)
        : pool(owner), inOrder(kind == Kind::inOrder), streamless(kind == Kind::streamless),
          timeline(std::move(served)) {}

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
    [[gnu::always_inline]] void* admit(Block* block, std::size_t requested) {
        block->requested = requested;
        block->freedAt = lastFree;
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

    /// Makes a block free, now that it waits for no other timeline.
    void release(Block* block) noexcept {
        lastFree = std::max(lastFree, block->freedAt);
        arena.give(block);
    }

    /// Makes a block free for anyone once the ticket is reached.
    [[gnu::noinline]] void defer(Block* block, Timeline& user, Timeline::Ticket ticket) noexcept {
        block->freedAt = 0;
        deferred.await(block, user, ticket);
        if (block->fences == 0) {
            release(block);
        }
    }

    /// Makes a live block's free wait for another timeline too.
    void share(Block* block, Timeline& user) {
        auto& users = otherUsers[block];
        block->shared = true;
        if (std::ranges::none_of(users, [&user](const auto& known) { return known.get() == &user; })) {
            users.push_back(user.shared_from_this());
        }
    }

    /// Releases the deferred blocks whose work has ended. Takes the lock itself.
    void collect() {
        if (const auto fences = deferredFences(); !fences.empty()) {
            anyPending(fences);
            const Guard guard(lock);
            deferred.drain([this](Block* block) { release(block); });
        }
    }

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
    Lane* nextInPool = nullptr;

    BiasedLock lock;
    std::shared_ptr<Timeline> timeline; ///< From here to `arena`, the lock guards all writes.
    Timeline::Ticket lastFree = 0;
    Counter liveBytes;
    Counter allocations;
    std::size_t collectAbove = std::numeric_limits<std::size_t>::max();
    DeferredFrees deferred;
    std::unordered_map<const Block*, std::vector<std::shared_ptr<Timeline>>> otherUsers;
    Arena arena;

    Counter allowance; ///< How high `liveBytes` can go without a new peak in the pool.
    std::uint64_t lastShareAsked = 0; ///< This and the next are guarded by the lane set's mutex.
    std::size_t liveAtShare = 0;

    Counter mostNeeded; ///< The most that it has had live when it needed more room.
    std::size_t seat = 0; ///< For a lane without a stream: whose it is.

    std::weak_ptr<Range> growsInto; ///< This and the next are guarded by the pool's growth mutex.
    std::size_t allocationsWhenIdle = 0;
    Patience patience;
    std::atomic<int> threadsInNeed{0};
    std::atomic<const void*> lastThreadInNeed{nullptr};
};

} // namespace Detail
} // namespace Mila::Dnn::Compute
