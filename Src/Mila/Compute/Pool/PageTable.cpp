#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/PageTable.hpp>

#include <bit>

#include <algorithm>

namespace Mila::Dnn::Compute::Detail {
namespace {

constexpr std::size_t pagesPerPool = 256;
constexpr std::size_t pagesPerBlock = 64;

// Beyond this many ranges, as with hundreds of graphs, whole-device ranges would use up the address space.
constexpr std::size_t roomyRanges = 64;
constexpr std::size_t modestRangeBytes = 1024 * mebibyte;
constexpr std::size_t leastRangeBytes = 64 * mebibyte;

} // namespace

Extent PageTable::grow(std::weak_ptr<Range>& range, std::size_t bytes, std::size_t blockBytes) {
    std::shared_ptr<Range> target = range.lock();
    if (segmented() || !target || target->end() - target->top < bytes) {
        range = target =
            segmented() ? reserve(bytes) : reserveRoomy(std::max(bytes, blockBytes), target ? target->size : 0);
    }
    const Extent grown{{target->top, bytes}, target.get()};
    ScopeExit rollback([&] {
        if (target->pages == 0) {
            emptyRanges_.push_back(*target);
        }
        release(grown);
    });
    const std::size_t step = pageBytes(bytes, blockBytes);
    while (target->top < grown.end()) {
        addPage(target, std::min(step, grown.end() - target->top));
    }
    source_->enable(grown.address, grown.size);
    rollback.cancel();
    if (!segmented()) {
        hold(0);
    }
    return grown;
}

// The driver's cost is for each page, whatever its size, and the waste is in pages that are partly
// used. So pages grow with the pool and with the block, which keeps both in proportion.
std::size_t PageTable::pageBytes(std::size_t growth, std::size_t blockBytes) const noexcept {
    if (segmented()) {
        return growth;
    }
    const std::size_t largest =
        std::max(stepFor(held() + growth, pagesPerPool, 20 * mebibyte), blockBytes / pagesPerBlock) + 1;
    const std::size_t pages = (growth + largest - 1) / largest;
    return roundUp((growth + pages - 1) / pages, source_->shape().granularity);
}

void PageTable::addPage(const std::shared_ptr<Range>& range, std::size_t bytes) {
    const PageSource::Handle handle = source_->create(bytes);
    ScopeExit rollback([&] { source_->destroy(handle); });
    const auto page = pages_.emplace(range->top, Page{{range->top, bytes}, handle, range}).first;
    ScopeExit unlist([&] { pages_.erase(page); });
    source_->map(range->top, bytes, handle);
    unlist.cancel();
    rollback.cancel();
    range->top += bytes;
    ++range->pages;
    mappings_.add(1);
    held_ += segmented() ? 0 : bytes;
}

void PageTable::hold(std::size_t bytes) noexcept { peakHeld_ = std::max(peakHeld(), held_ += bytes); }

std::shared_ptr<Range> PageTable::reserve(std::size_t bytes) {
    auto range = std::make_shared<Range>();
    for (;;) {
        emptyRanges_.reserve(std::bit_ceil(ranges_ + 1));
        const Span span{source_->reserve(bytes), bytes};
        ++ranges_;
        hold(segmented() ? bytes : 0);
        if (!forbidden_(span)) {
            *range = {span, span.address};
            return range;
        }
        emptyRanges_.push_back(span);
    }
}

// A lane is tightest in one range. But the rest of the program needs addresses too, so host memory, and any memory
// under a limit, takes them in proportion to its use.
std::shared_ptr<Range> PageTable::reserveRoomy(std::size_t leastBytes, std::size_t outgrownBytes) {
    const auto& shape = source_->shape();
    leastBytes = roundUp(leastBytes, shape.granularity);
    std::size_t wanted = ranges_ < roomyRanges ? shape.capacity : modestRangeBytes;
    if (const auto room = source_->addressRoom()) {
        wanted = std::min({wanted, std::max(leastRangeBytes, 2 * outgrownBytes), *room / 16});
    } else if (shape.layout != PageSource::Layout::stitchedRange) {
        wanted = std::min(wanted, std::max(leastRangeBytes, 8 * std::max(leastBytes, outgrownBytes)));
    }
    try {
        return reserve(std::max(leastBytes, roundUp(wanted, shape.granularity)));
    } catch (const std::bad_alloc&) {
        return reserve(leastBytes);
    }
}

std::optional<Span> PageTable::takeEmptyRange() noexcept {
    if (emptyRanges_.empty()) {
        return std::nullopt;
    }
    const Span range = emptyRanges_.back();
    emptyRanges_.pop_back();
    return range;
}

void PageTable::release(Span span) noexcept {
    for (auto next = pages_.lower_bound(span.end()); next != pages_.begin();) {
        const Page& page = std::prev(next)->second;
        if (!span.contains(page)) {
            break;
        }
        source_->unmap(page.address, page.size);
        source_->destroy(page.handle);
        if (page.range->top == page.end()) {
            page.range->top = page.address;
        }
        if (--page.range->pages == 0) {
            emptyRanges_.push_back(*page.range);
        }
        mappings_.subtract(1);
        held_ -= segmented() ? 0 : page.size;
        pages_.erase(std::prev(next));
    }
}

void PageTable::unreserve(Span range) noexcept {
    source_->unreserve(range.address, range.size);
    --ranges_;
    held_ -= segmented() ? range.size : 0;
}

std::vector<Span> PageTable::releasable(Span span) const {
    std::vector<Span> runs;
    for (auto at = pages_.lower_bound(span.address); at != pages_.end() && span.contains(at->second); ++at) {
        const Page& page = at->second;
        if (page.aliases != 0) {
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

std::unique_ptr<Stitch> PageTable::stitch(std::span<const Span> pieces) {
    auto made = std::make_unique<Stitch>();
    std::vector<Page*> pages;
    for (const Span piece : pieces) {
        made->pieces.push_back({piece});
        made->view.size += piece.size;
        for (auto at = std::prev(pages_.upper_bound(piece.address)); at != pages_.end() && at->first < piece.end();
             ++at) {
            pages.push_back(&at->second);
            made->mapping.size += at->second.size;
        }
    }
    made->pages.reserve(pages.size());
    made->mapping.address = reserve(made->mapping.size)->address;
    --ranges_;
    made->view.address = made->mapping.address + (pieces.front().address - pages.front()->address);
    ScopeExit rollback([&] { unstitch(*made); });
    for (Address at = made->mapping.address; Page* page : pages) {
        source_->map(at, page->size, page->handle);
        made->pages.push_back(page);
        ++page->aliases;
        mappings_.add(1);
        at += page->size;
    }
    source_->enable(made->mapping.address, made->mapping.size);
    rollback.cancel();
    return made;
}

void PageTable::unstitch(const Stitch& stitch) noexcept {
    for (Address at = stitch.mapping.address; Page* page : stitch.pages) {
        source_->unmap(at, page->size);
        --page->aliases;
        mappings_.subtract(1);
        at += page->size;
    }
    source_->unreserve(stitch.mapping.address, stitch.mapping.size);
}

} // namespace Mila::Dnn::Compute::Detail
