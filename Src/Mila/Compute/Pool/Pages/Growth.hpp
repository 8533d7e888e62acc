#pragma once

#include <Mila/Compute/Pool/Pages/Extensibles.hpp>
#include <Mila/Compute/Pool/Pages/Space.hpp>

#include <set>

namespace Mila::Dnn::Compute::Detail {

/// Owns a pool's pages, and makes every call to the source. There is a subclass for each way in which a
/// source gives memory. Its mutex is held over the source's calls, so no free takes it.
class Growth {
public:
    /// What a space needs, when nothing in it fits.
    struct Need {
        Arena::Search search;
        bool mayStitch = true;
        bool mayWait = false; ///< For all work.
        bool coarse = false; ///< Partly used pages are the least of its waste, so pages may be large.
        bool bloated = false; ///< The pool holds much more than it has ever needed.

        /// Memory is short, so nothing is rounded up.
        [[nodiscard]] bool tight() const noexcept { return search.effort == Arena::Effort::exhaustive; }

        /// How much must lie in one piece.
        [[nodiscard]] std::size_t size() const noexcept {
            return tight() ? search.size : Arena::footprint(search.size);
        }
    };

    /// What may happen to the pages.
    enum class Mode : std::uint8_t {
        open,
        closed, ///< The pool sleeps, or is about to. Pages may go; a call that would add one throws.
        frozen ///< Their bytes are on the way to or from the host. None comes or goes.
    };

    /// `name` is the pool's, and outlives it.
    static std::unique_ptr<Growth> forSource(PageSource& source, Quota& quota, const std::string& name);

    Growth(const Growth&) = delete;
    Growth& operator=(const Growth&) = delete;
    virtual ~Growth() = default;

    /// A used block in the space, for which it may stitch and grow. Null if the limit or the source refuses.
    Block* supply(Space& space, const Need& need);

    /// Whether a freed block may serve again.
    [[nodiscard]] virtual bool reusesMemory() const noexcept { return true; }

    /// Whether holes that lie apart can serve one block.
    [[nodiscard]] virtual bool stitches() const noexcept { return false; }

    /// Whether idle memory should be released before the pool grows for that need.
    [[nodiscard]] virtual bool releasesFirst(const Need& /*need*/) const noexcept { return false; }

    /// Whether the next three calls work.
    [[nodiscard]] virtual bool canExtend() const noexcept { return false; }

    /// An empty block in a new range. Null if the source refuses.
    Extensible* addExtensible(Extensibles& all, std::size_t rangeBytes);

    /// Makes the block use `size` bytes, with the pages that it lacks. False if the limit or the source refuses.
    bool extend(Extensibles& all, Extensible& block, std::size_t size);

    /// Returns about `bytes` of their spare pages to the source, as `Extensibles::takeSpare` chooses.
    void releaseSpare(Extensibles& all, std::size_t bytes);

    /// Moves whole free pages between spaces, for a block of `size`.
    bool movePages(Space& from, const SpanFilter& filter, Space& to, std::size_t size);

    /// Returns the space's whole free pages to the source. With `discard`, the source learns of the rest too.
    /// It stops once the pool holds no more than `goal`.
    void releasePages(Space& space, const SpanFilter& filter, bool discard, std::size_t goal = 0);

    /// Takes stitches that are in no cache. Each is unmapped once its work has ended.
    void retire(Stitches& stitches);

    /// The work that retired stitches still wait for.
    std::vector<Fence> retiredFences();

    /// Returns everything to the source, used or not.
    void releaseAll(Stitches& stitches, Extensibles& extensibles) noexcept;

    /// Notes the addresses of live blocks that are about to be released. They are not used again until they are freed.
    void noteLost(std::set<Address> lost) noexcept;

    /// Whether a lost block was there. It is true once.
    bool forgetLost(Address address) noexcept;

    /// Whether some lost block has yet to be freed. Any thread may ask.
    [[nodiscard]] bool hasLost() const noexcept { return anyLost_; }

    /// Waits for ranges that other threads are returning.
    void awaitReleases() const;

    /// Calls `action(page table)` under the mutex, and returns its result.
    template <class Action> decltype(auto) withPages(const Action& action) {
        const Mutex::Guard guard(mutex_);
        return action(pages_);
    }

    void setMode(Mode mode) noexcept {
        const Mutex::Guard guard(mutex_);
        mode_ = mode;
    }

    /// Rounds a growth up, and throws `std::bad_alloc` if there is no room for it.
    [[nodiscard]] std::size_t checkedGrowth(std::size_t bytes) const;

    /// The most that the pool could come to hold, by its limit and its source. It asks the source.
    [[nodiscard]] std::size_t ceiling() const;

    /// Without its regions.
    [[nodiscard]] std::size_t held() const noexcept MILA_UNCHECKED_LOCKS { return pages_.held(); }
    [[nodiscard]] std::size_t mappings() const noexcept MILA_UNCHECKED_LOCKS { return pages_.mappings(); }

    /// Returns the bytes in pages.
    std::size_t validate();

    /// For a fork. The second comes after every other lock of the pool.
    Mutex& mutex() noexcept { return mutex_; }
    Mutex& lostMutex() noexcept { return lostMutex_; }
    void forgetOtherThreads() noexcept { rangesInFlight_ = 0; }

protected:
    Growth(PageSource& source, Quota& quota, const std::string& name);

    /// As `supply`, but it throws `std::bad_alloc`.
    virtual Block* makeRoom(Space& space, const Need& need) MILA_REQUIRES(mutex_) = 0;

    void checkOpen() const MILA_REQUIRES(mutex_);

    /// Adds new memory to the space as one used block. If that throws, the memory is released.
    Block* addInUse(Space& space, Extent extent) MILA_REQUIRES(mutex_);

    void unmapRetired() MILA_REQUIRES(mutex_);
    void unreserveEmptyRanges() noexcept;

    PageSource* source_;
    Quota* quota_;
    Mutex mutex_;
    PageTable pages_ MILA_GUARDED_BY(mutex_);
    Stitches retired_ MILA_GUARDED_BY(mutex_);

private:
    const std::string* name_;
    Mode mode_ MILA_GUARDED_BY(mutex_) = Mode::open;
    std::atomic<std::size_t> rangesInFlight_{0};
    std::atomic<bool> anyLost_{false};
    Mutex lostMutex_;
    std::set<Address> lost_ MILA_GUARDED_BY(lostMutex_);
};

} // namespace Mila::Dnn::Compute::Detail
