#pragma once

#include <Mila/Compute/Pool/Heap/StitchCache.hpp>
#include <Mila/Compute/Pool/PageSource.hpp>
#include <Mila/Compute/Pool/Pages/Quota.hpp>
#include <Mila/Compute/Pool/Pages/SleepingMemory.hpp>

#include <bit>
#include <functional>
#include <map>
#include <span>

namespace Mila::Dnn::Compute::Detail {

/// A share of a pool. A small pool takes larger shares, up to `usual`, since it would be made of tiny steps.
inline std::size_t stepFor(std::size_t held, std::size_t share, std::size_t usual) noexcept {
    return std::max(held / share, std::min(usual, held / Tuning::smallPoolShare));
}

/// Where the page ends that holds the last of an extensible block's bytes. Pages grow with their offset, so that a
/// large block has few, and yet little of the last is wasted.
inline std::size_t pageEndFor(std::size_t bytes, std::size_t granularity) noexcept {
    return roundUp(
        bytes, roundUp(std::max<std::size_t>(std::bit_floor(bytes) / Tuning::pageShareOfExtensible, 1), granularity));
}

/// One reservation of the source. Pages have been mapped from its start up to `top`.
struct Range : Span, Origin {
    Address top = 0;
    std::size_t pages = 0;
    bool isMemory = false; ///< A segment: the reservation itself is the memory, and is one page.
    bool kept = false; ///< An extensible block's: it stays without pages, and they keep their sizes.
};

/// The unit in which memory is taken, stitched and returned. Pages differ in size.
struct Page : Span {
    PageSource::Handle handle = 0;
    std::shared_ptr<Range> range;
    std::size_t aliases = 0; ///< Stitches that map it.
};

/// A page at one of its addresses.
struct Mapping : Span {
    PageSource::Handle handle = 0;
};

/// Told of each page that is taken from the source, and with false of each that goes back. It runs under a lock of the
/// pool's, so it must neither call the pool nor throw.
using PageWatcher = std::function<void(Span page, bool taken)>;

/// The physical memory that a pool holds, and where it is mapped. Not thread-safe, but for its figures.
///
/// A call that throws has undone what it did.
class PageTable {
public:
    /// `forbidden` tells the address ranges that must not be used.
    PageTable(PageSource& source, Quota& quota, std::function<bool(Span)> forbidden)
        : source_(&source), quota_(&quota), forbidden_(std::move(forbidden)) {}

    /// Takes `bytes` more, at the top of `range` if there is room, and else in a new range that
    /// has room for `blockBytes`. If `coarse`, its pages are as large as any may be.
    Extent grow(std::weak_ptr<Range>& range, std::size_t bytes, std::size_t blockBytes, bool coarse);

    /// Takes one segment.
    Extent addSegment(std::size_t bytes);

    /// A range with no pages, which stays until `dropKept`.
    std::shared_ptr<Range> reserveKept(std::size_t bytes);
    void dropKept(Range& range) noexcept;

    /// Adds pages at the top of such a range, until it has `bytes`. If that throws, it has no new one.
    void growKept(const std::shared_ptr<Range>& range, std::size_t bytes);

    /// The range of the page around `address`.
    [[nodiscard]] std::shared_ptr<Range> rangeOf(Address address) const {
        return std::prev(pages_.upper_bound(address))->second.range;
    }

    /// Returns the pages that lie wholly in `span`. They must be in no heap and no stitch.
    void release(Span span) noexcept;

    /// A range with no page left, if there is one. The caller passes it to `unreserve`, with no lock held, because
    /// freeing a segment waits for the device.
    std::optional<Range> takeEmptyRange() noexcept;
    void unreserve(const Range& range) noexcept;

    /// The runs of whole pages in `span`, in order of address. If `unstitched`, only those that no stitch maps.
    [[nodiscard]] std::vector<Span> wholePages(Span span, bool unstitched) const;

    /// The first page boundary at or after `address`, which lies in a page or at its end.
    [[nodiscard]] Address boundaryFrom(Address address) const {
        return std::prev(pages_.lower_bound(address))->second.end();
    }

    /// From the first page boundary in `span` to the last. Nothing if it holds no boundary.
    [[nodiscard]] std::optional<Span> betweenBoundaries(Span span) const;

    /// A list of one new stitch.
    Stitches stitch(std::span<const Span> pieces);
    void unstitch(const Stitch& stitch) noexcept;

    /// Replaces the watcher, and tells it of the pages that there are.
    void watch(PageWatcher watcher);

    /// The pages that a block's addresses lie in, at their second address if it is stitched.
    [[nodiscard]] std::vector<Mapping> mappingsOf(Span block) const;

    // Sleep, in PageTableSleep.cpp. A page that sleeps keeps its address and its record, and has no memory.

    /// The runs of pages, in order of address. None spans two ranges.
    [[nodiscard]] std::vector<Span> runs() const;

    /// Lists its addresses in `SleepingMemory` under that name, and takes them off. Listing may throw half-way.
    void listAsSleeping(const std::string& pool);
    void unlistAsSleeping() noexcept;

    /// Gives back the memory of every page that has some.
    void sleep() noexcept;

    /// Cuts the sleeping pages that lie in no stitch where the spans start and end, so that what lies between the spans
    /// can be released.
    void cutPagesAround(std::span<const Span> spans);

    /// Joins sleeping pages that lie wholly in one of the spans and in no stitch, so that fewer have to be woken.
    void joinPages(std::span<const Span> spans) noexcept;

    /// Gives new memory to the pages below that address, and to the stitches. After a failure, call `sleep`.
    void wakePagesBelow(Address end);
    void wakeStitches();

    /// Call it once all pages and stitches have been woken.
    void finishWaking() noexcept;

    [[nodiscard]] bool asleep() const noexcept { return asleep_; }
    [[nodiscard]] std::size_t sleepingBytes() const noexcept { return sleepingBytes_; }

    /// Returns the bytes in pages.
    [[nodiscard]] std::size_t validate() const;

    [[nodiscard]] std::size_t held() const noexcept { return held_.load(); }
    [[nodiscard]] std::size_t mappings() const noexcept { return mappings_.get(); }

private:
    std::shared_ptr<Range> reserveRoomy(std::size_t leastBytes, std::size_t outgrownBytes);
    [[nodiscard]] std::size_t pageBytes(std::size_t growth, std::size_t blockBytes) const noexcept;
    Extent addPages(const std::shared_ptr<Range>& range, std::size_t bytes, std::size_t step);
    void addPage(const std::shared_ptr<Range>& range, std::size_t bytes);
    std::shared_ptr<Range> reserve(std::size_t bytes, bool isMemory = false);
    void hold(std::size_t bytes);
    void letGo(std::size_t bytes) noexcept;
    void giveMemory(Page& page);
    void takeMemory(const Page& page) noexcept;
    void mapStitch(const Stitch& stitch);
    void unmapStitch(const Stitch& stitch, std::size_t pages) noexcept;

    static constexpr Address everyAddress = std::numeric_limits<Address>::max();

    PageSource* source_;
    Quota* quota_;
    SleepingMemory* sleepingMemory_ = &processWide<SleepingMemory>();
    std::function<bool(Span)> forbidden_;
    PageWatcher watcher_ = [](Span /*page*/, bool /*taken*/) {};
    std::map<Address, Page> pages_;
    std::map<Address, const Stitch*> stitches_;
    std::vector<Range> emptyRanges_; ///< It has room for all ranges, so that releasing cannot fail.
    std::uint64_t rangesMade_ = 0;
    std::atomic<std::size_t> ranges_{0};
    std::atomic<std::size_t> held_{0};
    Counter mappings_;

    bool asleep_ = false; ///< From `sleep` to `finishWaking`.
    Address pagesAwakeBelow_ = everyAddress;
    Address stitchesAwakeBelow_ = everyAddress;
    std::size_t sleepingBytes_ = 0;
};

} // namespace Mila::Dnn::Compute::Detail
