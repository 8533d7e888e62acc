#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/Pages/PageTable.hpp>
#include <Mila/Compute/Pool/Tuning.hpp>

#include <algorithm>
#include <bit>

namespace Mila::Dnn::Compute::Detail {

Extent PageTable::grow(std::weak_ptr<Range>& range, std::size_t bytes, std::size_t blockBytes, bool coarse) {
    std::shared_ptr<Range> target = range.lock();
    if (!target || target->end() - target->top < bytes) {
        range = target = reserveRoomy(std::max(bytes, blockBytes), target ? target->size : 0);
    }
    const Extent grown = addPages(target, bytes, pageBytes(bytes, coarse ? unbounded : blockBytes));
    quota_->notePeak();
    return grown;
}

Extent PageTable::addSegment(std::size_t bytes) { return addPages(reserve(bytes, true), bytes, bytes); }

std::shared_ptr<Range> PageTable::reserveKept(std::size_t bytes) {
    auto range = reserve(bytes);
    range->kept = true;
    return range;
}

void PageTable::dropKept(Range& range) noexcept {
    if (range.kept = false; range.pages == 0) {
        emptyRanges_.push_back(range);
    }
}

void PageTable::growKept(const std::shared_ptr<Range>& range, std::size_t bytes) {
    const Span grown{range->top, range->address + bytes - range->top};
    ScopeExit rollback([&] { release(grown); });
    while (range->top < grown.end()) {
        const std::size_t offset = range->top - range->address;
        addPage(range, pageEndFor(offset + 1, source_->shape().granularity) - offset);
    }
    source_->enable(grown.address, grown.size);
    rollback.cancel();
    quota_->notePeak();
}

Extent PageTable::addPages(const std::shared_ptr<Range>& range, std::size_t bytes, std::size_t step) {
    const Extent grown{{range->top, bytes}, range.get()};
    ScopeExit rollback([&] {
        if (range->pages == 0) {
            emptyRanges_.push_back(*range);
        }
        release(grown);
    });
    while (range->top < grown.end()) {
        addPage(range, std::min(step, grown.end() - range->top));
    }
    source_->enable(grown.address, grown.size);
    rollback.cancel();
    return grown;
}

// The driver's cost is for each page, whatever its size, and the waste is in pages that are partly
// used. So pages grow with the pool and with the block, which keeps both in proportion.
std::size_t PageTable::pageBytes(std::size_t growth, std::size_t blockBytes) const noexcept {
    if (source_->shape().largePages) {
        return roundUp(Tuning::largePageBytes, source_->shape().granularity);
    }
    const std::size_t largest = std::max(stepFor(held() + growth, Tuning::pageShareOfPool, Tuning::usualPageBytes),
                                         blockBytes / Tuning::pageShareOfBlock) +
                                1;
    if (const std::size_t cap = std::max(Tuning::largestPageBytes, (held() + growth) / Tuning::mostLargestPages);
        largest > cap) {
        return roundUp(cap, source_->shape().granularity);
    }
    const std::size_t pages = (growth + largest - 1) / largest;
    return roundUp((growth + pages - 1) / pages, source_->shape().granularity);
}

void PageTable::addPage(const std::shared_ptr<Range>& range, std::size_t bytes) {
    assert(!asleep_);
    const auto page = pages_.emplace(range->top, Page{{range->top, bytes}, 0, range}).first;
    ScopeExit unlist([&] { pages_.erase(page); });
    giveMemory(page->second);
    unlist.cancel();
    range->top += bytes;
    ++range->pages;
    mappings_.add(1);
}

void PageTable::giveMemory(Page& page) {
    const std::size_t bytes = page.range->isMemory ? 0 : page.size;
    hold(bytes);
    ScopeExit uncount([&] { letGo(bytes); });
    page.handle = source_->create(page.size);
    ScopeExit destroy([&] { source_->destroy(page.handle); });
    source_->map(page.address, page.size, page.handle);
    destroy.cancel();
    uncount.cancel();
    watcher_(page, true);
}

void PageTable::takeMemory(const Page& page) noexcept {
    watcher_(page, false);
    source_->unmap(page.address, page.size);
    source_->destroy(page.handle);
    letGo(page.range->isMemory ? 0 : page.size);
}

void PageTable::watch(PageWatcher watcher) {
    watcher_ = std::move(watcher);
    for (const auto& [address, page] : pages_) {
        if (address < pagesAwakeBelow_) {
            watcher_(page, true);
        }
    }
}

void PageTable::hold(std::size_t bytes) {
    quota_->take(bytes);
    held_ += bytes;
}

void PageTable::letGo(std::size_t bytes) noexcept {
    held_ -= bytes;
    quota_->give(bytes);
}

std::shared_ptr<Range> PageTable::reserve(std::size_t bytes, bool isMemory) {
    auto range = std::make_shared<Range>();
    for (;;) {
        emptyRanges_.reserve(std::bit_ceil(ranges_ + 1));
        hold(isMemory ? bytes : 0);
        ScopeExit uncount([&] { letGo(isMemory ? bytes : 0); });
        const Span span{source_->reserve(bytes), bytes};
        uncount.cancel();
        ++ranges_;
        quota_->notePeak();
        *range = {span, {++rangesMade_}, span.address, 0, isMemory};
        if (!forbidden_(span)) {
            return range;
        }
        emptyRanges_.push_back(*range);
    }
}

// A lane is tightest in one range. But the rest of the program needs addresses too, so host memory, and any memory
// under a limit, takes them in proportion to its use.
std::shared_ptr<Range> PageTable::reserveRoomy(std::size_t leastBytes, std::size_t outgrownBytes) {
    const auto& shape = source_->shape();
    leastBytes = roundUp(leastBytes, shape.granularity);
    std::size_t wanted = ranges_ < Tuning::mostRoomyRanges ? shape.capacity : Tuning::modestRangeBytes;
    if (const auto room = source_->addressRoom()) {
        wanted = std::min({wanted, std::max(Tuning::leastRangeBytes, Tuning::rangeGrowthUnderLimit * outgrownBytes),
                           *room / Tuning::rangeShareOfAddresses});
    } else if (shape.layout != PageSource::Layout::stitchedRange) {
        wanted = std::min(wanted,
                          std::max(Tuning::leastRangeBytes, Tuning::rangeGrowth * std::max(leastBytes, outgrownBytes)));
    }
    try {
        return reserve(std::max(leastBytes, roundUp(wanted, shape.granularity)));
    } catch (const std::bad_alloc&) {
        return reserve(leastBytes);
    }
}

std::optional<Range> PageTable::takeEmptyRange() noexcept {
    if (emptyRanges_.empty()) {
        return std::nullopt;
    }
    const Range range = emptyRanges_.back();
    emptyRanges_.pop_back();
    return range;
}

void PageTable::release(Span span) noexcept {
    for (auto next = pages_.lower_bound(span.end()); next != pages_.begin();) {
        const Page& page = std::prev(next)->second;
        if (!span.contains(page)) {
            break;
        }
        assert(page.aliases == 0);
        if (page.address < pagesAwakeBelow_) {
            takeMemory(page);
        } else {
            sleepingBytes_ -= page.size;
        }
        if (page.range->top == page.end()) {
            page.range->top = page.address;
        }
        if (--page.range->pages == 0) {
            sleepingMemory_->remove(page.range->address);
            if (!page.range->kept) {
                emptyRanges_.push_back(*page.range);
            }
        }
        mappings_.subtract(1);
        pages_.erase(std::prev(next));
    }
}

void PageTable::unreserve(const Range& range) noexcept {
    source_->unreserve(range.address, range.size);
    --ranges_;
    letGo(range.isMemory ? range.size : 0);
}

std::vector<Span> PageTable::wholePages(Span span, bool unstitched) const {
    std::vector<Span> runs;
    for (auto at = pages_.lower_bound(span.address); at != pages_.end() && span.contains(at->second); ++at) {
        const Page& page = at->second;
        if (unstitched && page.aliases != 0) {
            continue;
        }
        if (!runs.empty() && runs.back().end() == page.address) {
            runs.back().size += page.size;
        } else {
            runs.push_back(page);
        }
    }
    return runs;
}

std::optional<Span> PageTable::betweenBoundaries(Span span) const {
    const Page& first = std::prev(pages_.upper_bound(span.address))->second;
    const Page& last = std::prev(pages_.lower_bound(span.end()))->second;
    const Address from = first.address == span.address ? first.address : first.end();
    const Address to = last.end() == span.end() ? last.end() : last.address;
    return from <= to ? std::optional(Span{from, to - from}) : std::nullopt;
}

Stitches PageTable::stitch(std::span<const Span> pieces) {
    Stitches list(1);
    Stitch* made = &list.front();
    std::vector<Page*>& pages = made->pages;
    for (const Span piece : pieces) {
        made->pieces.push_back({piece});
        made->view.size += piece.size;
        for (auto at = std::prev(pages_.upper_bound(piece.address)); at != pages_.end() && at->first < piece.end();
             ++at) {
            pages.push_back(&at->second);
            made->mapping.size += at->second.size;
        }
    }
    made->mapping.address = reserve(made->mapping.size)->address;
    --ranges_;
    made->view.address = made->mapping.address + (pieces.front().address - pages.front()->address);
    ScopeExit rollback([&] {
        stitches_.erase(made->mapping.address);
        source_->unreserve(made->mapping.address, made->mapping.size);
    });
    stitches_[made->mapping.address] = made;
    mapStitch(*made);
    rollback.cancel();
    std::ranges::for_each(pages, [](Page* page) { ++page->aliases; });
    mappings_.add(pages.size());
    return list;
}

void PageTable::mapStitch(const Stitch& stitch) {
    std::size_t mapped = 0;
    ScopeExit rollback([&] { unmapStitch(stitch, mapped); });
    for (Address at = stitch.mapping.address; const Page* page : stitch.pages) {
        source_->map(at, page->size, page->handle);
        ++mapped;
        at += page->size;
    }
    source_->enable(stitch.mapping.address, stitch.mapping.size);
    rollback.cancel();
}

void PageTable::unmapStitch(const Stitch& stitch, std::size_t pages) noexcept {
    for (Address at = stitch.mapping.address; const Page* page : std::span(stitch.pages).first(pages)) {
        source_->unmap(at, page->size);
        at += page->size;
    }
}

std::vector<Mapping> PageTable::mappingsOf(Span block) const {
    std::vector<Mapping> found;
    if (const auto above = stitches_.upper_bound(block.address);
        above != stitches_.begin() && std::prev(above)->second->mapping.contains(block)) {
        const auto& [start, stitch] = *std::prev(above);
        for (Address at = start; const Page* page : stitch->pages) {
            if (at < block.end() && block.address < at + page->size) {
                found.push_back({{at, page->size}, page->handle});
            }
            at += page->size;
        }
        return found;
    }
    auto at = pages_.upper_bound(block.address);
    for (at = at != pages_.begin() ? std::prev(at) : at; at != pages_.end() && at->first < block.end(); ++at) {
        if (block.address < at->second.end()) {
            found.push_back({at->second, at->second.handle});
        }
    }
    return found;
}

std::size_t PageTable::validate() const {
    std::size_t bytes = 0;
    std::size_t mappings = 0;
    Address end = 0;
    for (const auto& [address, page] : pages_) {
        ensure(address >= std::exchange(end, page.end()) && page.range->contains(page) && end <= page.range->top,
               "pages lie apart, in their ranges");
        bytes += page.size;
        mappings += 1 + page.aliases;
    }
    std::size_t emptySegments = 0;
    for (const Range& range : emptyRanges_) {
        emptySegments += range.isMemory ? range.size : 0;
    }
    ensure(bytes + emptySegments == held() + sleepingBytes_ && mappings == mappings_.get(),
           "the pages and their mappings are counted");
    return bytes;
}

void PageTable::unstitch(const Stitch& stitch) noexcept {
    unmapStitch(stitch, stitch.mapping.address < stitchesAwakeBelow_ ? stitch.pages.size() : 0);
    std::ranges::for_each(stitch.pages, [](Page* page) { --page->aliases; });
    mappings_.subtract(stitch.pages.size());
    stitches_.erase(stitch.mapping.address);
    sleepingMemory_->remove(stitch.mapping.address);
    source_->unreserve(stitch.mapping.address, stitch.mapping.size);
}

} // namespace Mila::Dnn::Compute::Detail
