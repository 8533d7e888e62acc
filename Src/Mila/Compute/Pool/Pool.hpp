#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/Fork.hpp>
#include <Mila/Compute/Pool/OutOfMemory.hpp>
#include <Mila/Compute/Pool/Sleep/Sleeper.hpp>
#include <Mila/Compute/Pool/Supplier.hpp>

namespace Mila::Dnn::Compute {

namespace Detail {
class Regions;
enum class PoolEvent : char;
} // namespace Detail

/// When a freed block may be handed out again.
enum class Reuse : std::uint8_t {
    inOrder, ///< At once, for later work on the same timeline.
    afterCompletion ///< Once its work has ended, because the host may write it the moment it gets it.
};

/// Called with the requested size when nothing more can be reclaimed. It may free memory, and
/// returns whether to try again.
using OutOfMemoryHandler = std::function<bool(std::size_t)>;

/// The allocator behind every resource. Thread-safe.
///
/// A region is a pool of its own with a parent. The parent's figures, limit, trims and sleep include its regions, and
/// it finds their blocks too.
class Pool {
public:
    struct Settings {
        std::string name; ///< For messages.
        std::size_t alignment = 256; ///< Of every block; a power of two, 64 or more.
        Reuse reuse = Reuse::inOrder;
        /// All work together: what calls without a stream wait for.
        std::shared_ptr<Timeline> everything = std::make_shared<HostTimeline>();
        /// No queued work ever touches the memory, and its alignment is 64. Tiny blocks then share slabs.
        bool hostOnly = false;
        Pool* parent = nullptr; ///< Set by `forRegion`.
    };

    Pool(Settings settings, std::unique_ptr<PageSource> source);
    Pool(const Pool&) = delete;
    Pool& operator=(const Pool&) = delete;
    ~Pool();

    /// The fast path of `allocate`. Null where the slow path is needed, or `allowed()` says no. That must take no lock.
    /// It is asked half-way, so that the records which the call needs next reach the cache meanwhile.
    template <class Allowed = std::true_type>
    [[MILA_COMPUTE_INLINE]] void* tryAllocate(std::size_t bytes, std::size_t alignment, Timeline& timeline,
                                              Allowed allowed = {}) {
        Lane* lane = fastLane(timeline);
        if (lane == nullptr || bytes - 1 >= capacity_ || alignment > alignment_ || !std::has_single_bit(alignment))
            [[unlikely]] {
            return nullptr;
        }
        void* pointer = std::is_same_v<Allowed, std::true_type> && bytes <= tinyBytes_
                            ? lane->tryAllocateTiny(bytes, timeline)
                            : lane->tryAllocate(bytes, Detail::roundUp(bytes, alignment_), timeline, allowed);
        context_.usage.watch(lane->account());
        return pointer;
    }

    /// The same for `deallocate`. False where the slow path is needed.
    template <class Allowed = std::true_type>
    [[MILA_COMPUTE_INLINE]] bool tryDeallocate(void* pointer, std::size_t bytes, Timeline& timeline,
                                               Allowed allowed = {}) noexcept {
        Lane* lane = fastLane(timeline);
        if (lane == nullptr) [[unlikely]] {
            return false;
        }
        return std::is_same_v<Allowed, std::true_type> && bytes - 1 < tinyBytes_
                   ? lane->tryFreeTiny(Detail::toAddress(pointer), bytes)
                   : lane->tryFree(Detail::toAddress(pointer), bytes, timeline, allowed);
    }

    /// A block for work on `timeline`; for `everything()`, one that no queued work touches. While there is room,
    /// only a call that `mayWait` waits for all work.
    void* allocate(std::size_t bytes, std::size_t alignment, Timeline& timeline, bool mayWait = false);

    /// The block that was at that address before, again. Null unless its memory is free for `timeline`, as it stays
    /// for one that keeps its layout.
    void* allocateAt(void* pointer, std::size_t bytes, Timeline& timeline);

    /// Frees a block after the work queued on `timeline` and on its own. Never waits for the device.
    /// A pointer that is not live, or a wrong size, is reported and ignored.
    void deallocate(void* pointer, std::size_t bytes, Timeline& timeline) noexcept {
        free({Detail::toAddress(pointer), bytes, &timeline});
    }

    /// The same, where `timeline` is known to follow the block's work on its own.
    void deallocateOnTimelineAlone(void* pointer, std::size_t bytes, Timeline& timeline) noexcept {
        free({Detail::toAddress(pointer), bytes, &timeline, false});
    }

    /// The same, after the work on the block's own timeline alone.
    void deallocateOnOwnTimeline(void* pointer, std::size_t bytes) noexcept {
        free({Detail::toAddress(pointer), bytes});
    }

    /// For a free that may wait for all work. It does so if the blocks that need that have piled up, and made calls
    /// that may not wait grow the pool.
    void clearBacklog() { reclaimer_.clearBacklog(); }

    /// Asks about the freed memory that `timeline` cannot have yet, which allocations do only when they find no other.
    void pollFor(Timeline& timeline);

    /// Makes the block's free wait for `timeline` too. Throws `std::invalid_argument` unless it is a live block.
    /// Returns what `timeline` has yet to wait for, because it may touch what the block held before.
    std::optional<Detail::Fence> recordUse(const void* pointer, Timeline& timeline);

    /// Whether the source can add pages to a range, as the next calls need.
    [[nodiscard]] bool canExtend() const noexcept { return growth_->canExtend(); }

    /// A block that `extend` can lengthen in place, up to `capacity`.
    void* allocateExtensible(std::size_t bytes, std::size_t capacity, Timeline& timeline, bool mayWait = false);

    /// Lengthens such a block to `bytes`. If that fails, the block is as it was.
    void extend(void* pointer, std::size_t bytes);

    /// Shortens it. The pool has the pages beyond once the work that is queued on the block has ended.
    /// Returns the memory that it still holds, which is all that it had while a graph uses it.
    std::size_t shrink(void* pointer, std::size_t bytes);

    /// The memory that such a block holds with so many bytes: whole pages.
    [[nodiscard]] std::size_t heldForExtensible(std::size_t bytes) const noexcept {
        return bytes <= capacity_ ? Detail::pageEndFor(bytes, source_->shape().granularity) : bytes;
    }

    /// Whether calls must take the slow path now. It guards no data: a call that reads it late came before the change.
    [[nodiscard]] bool diverted() const noexcept { return diverted_.load(std::memory_order_relaxed) != 0; }

    /// False where each block is an allocation of the source's.
    [[nodiscard]] bool reusesMemory() const noexcept { return growth_->reusesMemory(); }

    /// Waits for the work on freed blocks, and gives back every unused page and record.
    void trim();

    /// The same for the pages of one partition whose timelines have closed. It leaves all else as it is.
    void trim(std::uint64_t partition);

    /// Forgets all memory, because the source has lost it. Later frees of its blocks are ignored.
    void abandon();

    /// The settings for a new region of this pool. Throws `std::invalid_argument` for a name that will not do.
    [[nodiscard]] Settings forRegion(std::string name);

    /// Takes a pool that was made with such settings. It stays until it is closed and holds nothing.
    void addRegion(const std::shared_ptr<Pool>& region);

    /// The two steps above.
    [[nodiscard]] std::shared_ptr<Pool> openRegion(std::string name, std::unique_ptr<PageSource> source);

    /// For a region that will allocate no more: trims it, and lets its parent drop it.
    void close() noexcept;

    /// A region that is closed meanwhile is not dropped until each `keepOpen` has had its `letClose`. The last of those
    /// waits for no work. If `release`, it gives back the pages whose work has ended.
    void keepOpen() noexcept { ++keepers_; }
    void letClose(bool release) noexcept;

    /// A pointer that keeps this pool alive, if it is a region.
    [[nodiscard]] std::shared_ptr<Pool> share();

    /// Calls `visit` on this pool and on each of its regions.
    void forEachMember(const std::function<void(Pool&)>& visit);

    /// Gives back every page and keeps the addresses, and the reverse. If either throws, all is as it was.
    void sleep(Contents contents, const Progress& progress);
    void wake(HostCopy hostCopy, const Progress& progress);
    [[nodiscard]] bool asleep() const noexcept { return sleeper_.asleep(); }

    /// Sleeping throws until each `keepAwake` has had its `letSleep`. The first throws if the pool sleeps.
    void keepAwake() { sleeper_.addGuest(); }
    void letSleep() noexcept { sleeper_.removeGuest(); }

    /// The pages that some of its own blocks lie in, in order of address. They hold while it is kept awake.
    [[nodiscard]] std::vector<Detail::Mapping> mappingsOf(std::span<const Detail::Span> blocks);

    /// The pool of its family that has a live block there, and the block's size. Throws `std::invalid_argument` if none
    /// has.
    [[nodiscard]] std::pair<std::shared_ptr<Pool>, std::size_t> findBlock(const void* pointer);

    /// The most that the pool may hold. It does not shrink the pool: `trim` does.
    void setLimit(std::optional<std::size_t> bytes) noexcept { quota_.setLimit(bytes.value_or(Detail::unbounded)); }
    [[nodiscard]] std::optional<std::size_t> limit() const noexcept;
    void setOutOfMemoryHandler(OutOfMemoryHandler handler);

    [[nodiscard]] MemoryStatistics statistics();
    [[nodiscard]] std::size_t heldBytes() const noexcept { return quota_.held(); }
    [[nodiscard]] std::size_t heldBytes(std::uint64_t partition);
    void resetPeaks();

    /// Roughly how much host memory the pool's own records take.
    [[nodiscard]] std::size_t metadataBytes();

    /// Calls `visit(pointer, bytes)` for each live block. `visit` must not call the pool.
    void forEachLiveBlock(const std::function<void(void*, std::size_t)>& visit);

    /// The addresses of all held memory, by the number of its partition. Each live block lies within one span.
    [[nodiscard]] std::map<std::uint64_t, std::vector<Detail::Span>> survey();

    /// The spans of pages that a live block stands for: itself, unless it is stitched. Empty for any other address.
    [[nodiscard]] std::vector<Detail::Span> piecesOf(const void* pointer);

    void watchPages(const Detail::PageWatcher& watcher);

    /// Throws `std::logic_error` if the pool's records contradict each other. No other call may be under way.
    void validate();

    /// Has every pool that the recording covers tell the recorder of its calls, and first of its live blocks.
    static void joinRecording();

    [[nodiscard]] const std::string& name() const noexcept { return context_.name.text; }
    [[nodiscard]] const std::string& regionName() const noexcept { return context_.name.region; }
    [[nodiscard]] Timeline& everything() const noexcept { return *context_.everything; }
    [[nodiscard]] PageSource& source() const noexcept { return *source_; }

private:
    friend class Detail::ForkGuard;
    using Lane = Detail::Lane;
    struct SleepingRegions;

    /// Why calls must take the slow path.
    enum Diversion : std::uint8_t { recorded = 1, sleeping = 2, forGood = 4 };

    /// Calls `attempt` on this pool and then on its regions, until it returns true.
    template <class Attempt> bool findMember(Attempt attempt);

    [[nodiscard, MILA_COMPUTE_INLINE]] Lane* cachedLane(Timeline& timeline) const noexcept {
        Lane* lane = timeline.lanes().find(this, slot_);
        return lane != nullptr && lane->pool == this ? lane : laneElsewhere(timeline);
    }

    [[nodiscard, MILA_COMPUTE_INLINE]] Lane* fastLane(Timeline& timeline) const noexcept {
        return diverted() ? nullptr : cachedLane(timeline);
    }

    [[nodiscard, MILA_COMPUTE_COLD]] Lane* laneElsewhere(Timeline& timeline) const noexcept;
    Lane& enter(Timeline& timeline);
    template <class Attempt> void* allocateBy(std::size_t bytes, Timeline& timeline, const Attempt& attempt);
    template <class Attempt> void untilThereIsRoom(std::size_t bytes, const Attempt& attempt);
    template <class Action> void withExtensible(void* pointer, const Action& action);
    bool makeRoom(std::size_t bytes, bool& relativesTrimmed);
    bool trimRelatives(std::size_t bytes);
    void dropClosedRegions();
    void addCounts(MemoryStatistics& sum) const noexcept;
    void checkAwake() const;
    void divert(Diversion reason, bool on) noexcept;
    void noteAllocation(Lane& lane, void* pointer, std::size_t bytes, const Timeline& timeline);
    void free(Lane::Free call) noexcept;
    void record(Detail::PoolEvent event) const noexcept;
    void followRecording() noexcept;
    void beforeFork() noexcept;
    void afterFork(bool inChild) noexcept;
    void reportInvalidFree(const Lane::Free& call) noexcept;
    [[noreturn]] void throwNotLive(const void* pointer) const;
    [[noreturn]] void throwOutOfMemory(std::size_t bytes);

    std::size_t slot_;
    std::size_t alignment_;
    std::size_t capacity_;
    std::size_t tinyBytes_ = 0;
    std::atomic<unsigned> diverted_{0};
    bool lost_ = false; ///< In a forked child that cannot use the source. It only ever reads the figures.

    std::atomic<int> keepers_{1}; ///< One until `close`, and one for each `keepOpen`.
    std::atomic<bool> closed_{false};
    Pool* parent_;
    std::unique_ptr<PageSource> source_;
    Detail::Quota quota_;
    Detail::LaneContext context_;
    std::unique_ptr<Detail::Growth> growth_ = Detail::Growth::forSource(*source_, quota_, context_.name.text);
    Detail::Partitions partitions_{context_};
    Detail::Reclaimer reclaimer_{context_, partitions_, *growth_, *source_};
    Detail::Supplier supplier_{context_, partitions_, *growth_, reclaimer_, source_->shape().granularity};
    Detail::Sleeper sleeper_; ///< With its lambda here, GCC 15 could not read the module.
    std::atomic<std::uint64_t> invalidFrees_{0};
    Detail::Mutex handlerMutex_;
    std::shared_ptr<const OutOfMemoryHandler> handler_ MILA_GUARDED_BY(handlerMutex_);
    std::unique_ptr<Detail::Regions> regions_;

    static constexpr std::string_view forkKind = "Pool";
    Detail::ForkGuard forkGuard_{*this, forkKind};
};

} // namespace Mila::Dnn::Compute
