#pragma once

#include <Mila/Compute/Platform/Fork.hpp>
#include <Mila/Compute/Pool/LaneSet.hpp>
#include <Mila/Compute/Pool/OutOfMemory.hpp>
#include <Mila/Compute/Pool/PageTable.hpp>
#include <Mila/Compute/Pool/Statistics.hpp>

#include <functional>
#include <set>
#include <string>

namespace Mila::Dnn::Compute {

/// When a freed block may be handed out again.
enum class Reuse : std::uint8_t {
    inOrder, ///< At once, for later work on the same timeline.
    afterCompletion ///< Once its work has ended, because the host may write it the moment it gets it.
};

/// Called with the requested size when nothing more can be reclaimed. It may free memory, and
/// returns whether to try again.
using OutOfMemoryHandler = std::function<bool(std::size_t)>;

/// The allocator behind every resource. Thread-safe.
class Pool {
public:
    struct Settings {
        std::string name; ///< For messages.
        std::size_t alignment = 256; ///< Of every block; a power of two, 64 or more.
        Reuse reuse = Reuse::inOrder;
        /// All work together: what calls without a stream wait for.
        std::shared_ptr<Timeline> everything = std::make_shared<HostTimeline>();
    };

    Pool(Settings settings, std::unique_ptr<PageSource> source);
    Pool(const Pool&) = delete;
    Pool& operator=(const Pool&) = delete;
    ~Pool();

    /// The fast path of `allocate`. Null where the slow path is needed, or `allowed()` says no. That must take no lock.
    /// It is asked half-way, so that the records which the call needs next reach the cache meanwhile.
    template <class Allowed = std::true_type>
    [[gnu::always_inline]] void* tryAllocate(std::size_t bytes, std::size_t alignment, Timeline& timeline,
                                             Allowed allowed = {}) {
        Detail::Lane* lane = fastLane(timeline);
        if (lane == nullptr || bytes - 1 >= capacity_ || alignment > alignment_ || !std::has_single_bit(alignment))
            [[unlikely]] {
            return nullptr;
        }
        void* pointer = nullptr;
        {
            const Detail::Lane::Guard guard(lane->lock);
            Detail::Block* block =
                lane->timeline.get() == &timeline ? lane->take(Detail::roundUp(bytes, alignment_), false) : nullptr;
            if (block == nullptr) [[unlikely]] {
                return nullptr;
            }
            lane->arena.live().prefetch(block->key);
            if (!allowed()) [[unlikely]] {
                lane->arena.give(block);
                return nullptr;
            }
            pointer = lane->admit(block, bytes);
        }
        watchPeak(*lane);
        return pointer;
    }

    /// The same for `deallocate`. False where the slow path is needed.
    template <class Allowed = std::true_type>
    [[gnu::always_inline]] bool tryDeallocate(void* pointer, std::size_t bytes, Timeline& timeline,
                                              Allowed allowed = {}) noexcept {
        Detail::Lane* lane = fastLane(timeline);
        if (lane == nullptr) [[unlikely]] {
            return false;
        }
        const Detail::Lane::Guard guard(lane->lock);
        Detail::Block** link = lane->arena.live().find(Detail::toAddress(pointer));
        if (*link == nullptr || !hasSize(**link, bytes) || (*link)->shared || (*link)->tenure != lane->tenure ||
            lane->timeline.get() != &timeline) [[unlikely]] {
            return false;
        }
        __builtin_prefetch((*link)->before, 1);
        __builtin_prefetch((*link)->after, 1);
        if (!allowed()) [[unlikely]] {
            return false;
        }
        if (lane->inOrder) [[likely]] {
            lane->lastFree = timeline.now();
            lane->arena.give(lane->dismiss(link));
        } else {
            lane->free(lane->dismiss(link), &timeline);
        }
        return true;
    }

    /// A block for work on `timeline`; for `everything()`, one that no queued work touches. While there is room,
    /// only a call that `mayWait`, as `cudaFree` would, waits for all work.
    void* allocate(std::size_t bytes, std::size_t alignment, Timeline& timeline, bool mayWait = false);

    /// Frees a block after the work queued on `timeline` and on its own. Never waits for the device.
    /// A pointer that is not live, or a wrong size, is reported and ignored.
    void deallocate(void* pointer, std::size_t bytes, Timeline& timeline) noexcept { free(pointer, bytes, &timeline); }

    /// The same, where `timeline` is known to follow the block's work on its own.
    void deallocateOnTimelineAlone(void* pointer, std::size_t bytes, Timeline& timeline) noexcept {
        free(pointer, bytes, &timeline, false);
    }

    /// The same, after the work on the block's own timeline alone.
    void deallocateOnOwnTimeline(void* pointer, std::size_t bytes) noexcept { free(pointer, bytes, nullptr); }

    /// For a free that may wait as `cudaFree` does. It waits for all work if the blocks that need that have piled up
    /// and made calls that may not wait grow the pool.
    void clearBacklog();

    /// Makes the block's free wait for `timeline` too. Throws `std::invalid_argument` unless it is a live block.
    /// Returns what `timeline` has yet to wait for, because it may touch what the block held before.
    std::optional<Detail::Fence> recordUse(const void* pointer, Timeline& timeline);

    /// Whether the source can add pages to a range, as the next two calls need.
    [[nodiscard]] bool canExtend() const noexcept { return layout_ > Layout::segments; }

    /// A block that `extend` can lengthen in place, up to `capacity`.
    void* allocateExtensible(std::size_t bytes, std::size_t capacity, Timeline& timeline, bool mayWait = false);

    /// Lengthens such a block to `bytes`. If that fails, the block is as it was.
    void extend(void* pointer, std::size_t bytes);

    /// Whether calls must take the slow path now.
    [[nodiscard]] bool diverted() const noexcept { return diversions_->load(std::memory_order_relaxed) != 0; }

    /// Waits for the work on freed blocks, and returns every unused page to the source.
    void trim();

    /// Forgets all memory, because the source has lost it. Later frees of its blocks are ignored.
    void abandon();

    /// The most that the pool may hold. It does not shrink the pool: `trim` does.
    void setLimit(std::optional<std::size_t> bytes) noexcept { limit_ = bytes.value_or(noLimit); }
    [[nodiscard]] std::optional<std::size_t> limit() const noexcept;
    void setOutOfMemoryHandler(OutOfMemoryHandler handler);

    [[nodiscard]] MemoryStatistics statistics();
    [[nodiscard]] std::size_t heldBytes() const noexcept { return pages_.held(); }
    void resetPeaks();

    /// Roughly how much host memory the pool's own records take.
    [[nodiscard]] std::size_t metadataBytes();

    /// Calls `visit(pointer, bytes)` for each live block. `visit` must not call the pool.
    void forEachLiveBlock(const std::function<void(void*, std::size_t)>& visit);

    /// Tells the recorder of every pool's live blocks.
    static void recordLiveBlocks();

    [[nodiscard]] const std::string& name() const noexcept { return name_; }
    [[nodiscard]] Timeline& everything() const noexcept { return *everything_; }
    [[nodiscard]] PageSource& source() const noexcept { return *source_; }

private:
    friend class Detail::ForkGuard;
    using Lane = Detail::Lane;
    using Layout = PageSource::Layout;
    static constexpr std::size_t noLimit = std::numeric_limits<std::size_t>::max();

    /// Keeps a timeline's lane from passing to another.
    class Visit {
    public:
        Visit(Pool& pool, Timeline& timeline) : lane(pool.enter(timeline)) {}
        Visit(const Visit&) = delete;
        Visit& operator=(const Visit&) = delete;
        ~Visit() { --lane.threadsInNeed; }

        Lane& lane;
    };

    struct Request {
        Lane& lane;
        std::size_t bytes;
        std::size_t alignment;
        std::size_t size; ///< Rounded, with room to align.
        bool mayWait;
    };

    struct RetiredStitch {
        std::unique_ptr<Detail::Stitch> stitch;
        Detail::Fence fence;
    };

    static bool hasSize(const Detail::Block& block, std::size_t bytes) noexcept {
        return block.requested == bytes || bytes == unknownSize;
    }

    [[nodiscard, gnu::always_inline]] Lane* cachedLane(const Timeline& timeline) const noexcept {
        Lane* lane = timeline.lanes_[slot_].load(std::memory_order_acquire);
        return lane != nullptr && lane->pool == this ? lane : streamlessLane(timeline);
    }

    [[nodiscard, gnu::always_inline]] Lane* fastLane(const Timeline& timeline) const noexcept {
        return diverted() ? nullptr : cachedLane(timeline);
    }

    [[gnu::always_inline]] void watchPeak(Lane& lane) {
        if (lane.liveBytes.get() > lane.allowance.get()) [[unlikely]] {
            notePeak(lane);
        }
    }

    // Pool.cpp
    void notePeak(Lane& lane);
    [[nodiscard, gnu::cold]] Lane* streamlessLane(const Timeline& timeline) const noexcept;
    Lane& laneOf(Timeline& timeline);
    Lane& enter(Timeline& timeline);
    void free(void* pointer, std::size_t bytes, Timeline* freeing, bool afterOwn = true) noexcept;
    void beforeFork() noexcept;
    void afterFork(bool inChild) noexcept;
    void* serve(const Request& request, bool underPressure = false);
    void reportInvalidFree(const void* pointer, std::size_t bytes, std::optional<std::size_t> realBytes) noexcept;
    [[noreturn]] void throwNotLive(const void* pointer) const;
    [[noreturn]] void throwOutOfMemory(std::size_t bytes);

    // PoolGrowth.cpp
    void* supplyAndServe(const Request& request, bool underPressure);
    [[nodiscard]] bool stitches(std::size_t size) const noexcept;
    [[nodiscard]] bool bloated(std::size_t request, std::size_t share);
    void* serveExactly(const Request& request);
    void supply(const Request& request, std::size_t size, bool underPressure);
    Detail::Extent grow(Lane& lane, std::size_t missing, std::size_t size, bool underPressure);
    void checkLimit(std::size_t growth) const;
    [[nodiscard]] std::size_t segmentFor(const Request& request, std::size_t size);

    // PoolBacklog.cpp
    void collect(const Request& request);
    void settle();
    void* awaitOwnFrees(const Request& request);
    [[nodiscard]] std::size_t toleratedBacklog() const noexcept;

    // PoolLending.cpp
    bool gather(Lane& lane);
    void shed(Lane& lane) noexcept;
    bool borrow(Lane& lane, std::size_t size, std::size_t missing, bool underPressure);

    // PoolExtension.cpp
    void* withRoom(Lane& lane, std::size_t bytes, const std::function<void*()>& attempt);

    // PoolReclaim.cpp
    void* serveUnderPressure(std::size_t bytes, const std::function<void*()>& attempt);
    bool reclaim(const std::function<bool()>& enough);
    void recall(Lane& lane, bool onlyReady);
    std::vector<Detail::Fence> recallAll(bool onlyReady);
    void releaseIdle();
    void releaseUnused();
    void releaseAll() noexcept;
    void retireStitches(Lane& lane, std::size_t keptBytes);
    void unmapRetiredStitches();
    void unreserveEmptyRanges() noexcept;

    std::size_t slot_;
    std::size_t alignment_;
    std::size_t capacity_;
    const std::atomic<unsigned>* diversions_;
    Layout layout_;
    Reuse reuse_;
    std::string name_;
    std::shared_ptr<Timeline> everything_;
    std::unique_ptr<PageSource> source_;
    Detail::LaneSet lanes_;
    Lane* unordered_; ///< A lane of `everything_`, in which idle memory merges. No work touches its free blocks.
    std::atomic<std::size_t> limit_{noLimit};
    std::atomic<std::uint64_t> invalidFrees_{0};
    std::atomic<std::size_t> rangesInFlight_{0};
    std::atomic<bool> streamsOverlap_{false}; ///< Since the last trim, a lane has wanted a busy lane's memory.

    std::atomic<bool> backlogHurts_{false}; ///< Since the last trim, the pool has grown past a backlog.

    // Locks are taken in this order, and then the lane set's and a lane's. A free never takes the first, and only
    // its holder takes two lanes' locks.
    std::mutex growthMutex_;
    Detail::PageTable pages_;
    std::vector<RetiredStitch> retired_;
    std::size_t largestSegment_ = 0; ///< Since the last trim.
    OutOfMemoryHandler handler_;
    std::mutex lostMutex_;
    std::set<Address> lost_; ///< Blocks that were live at `abandon`. Their addresses are not used again.

    Detail::ForkGuard forkGuard_{*this};
};

} // namespace Mila::Dnn::Compute
