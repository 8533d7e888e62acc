// Taking the memory from a page table's pages, and giving them new memory at the same addresses.
#include <Mila/Compute/Pool/Pages/PageTable.hpp>

namespace Mila::Dnn::Compute::Detail {

std::vector<Span> PageTable::runs() const {
    std::vector<Span> found;
    for (const auto& [address, page] : pages_) {
        if (!found.empty() && found.back().end() == address && address != page.range->address) {
            found.back().size += page.size;
        } else {
            found.push_back(page);
        }
    }
    return found;
}

void PageTable::listAsSleeping(const std::string& pool) {
    for (const Span run : runs()) {
        sleepingMemory_->add(*rangeOf(run.address), pool);
    }
    for (const auto& [address, stitch] : stitches_) {
        sleepingMemory_->add(stitch->mapping, pool);
    }
}

void PageTable::unlistAsSleeping() noexcept {
    for (const auto& [address, page] : pages_) {
        sleepingMemory_->remove(page.range->address);
    }
    for (const auto& [address, stitch] : stitches_) {
        sleepingMemory_->remove(address);
    }
}

void PageTable::sleep() noexcept {
    for (const auto& [address, stitch] : stitches_) {
        unmapStitch(*stitch, address < stitchesAwakeBelow_ ? stitch->pages.size() : 0);
    }
    for (const auto& [address, page] : pages_) {
        if (address < pagesAwakeBelow_) {
            takeMemory(page);
            sleepingBytes_ += page.size;
        }
    }
    pagesAwakeBelow_ = stitchesAwakeBelow_ = 0;
    asleep_ = true;
}

void PageTable::cutPagesAround(std::span<const Span> spans) {
    assert(pagesAwakeBelow_ == 0);
    const std::size_t granularity = source_->shape().granularity;
    for (const Span span : spans) {
        for (const Address cut : {span.address / granularity * granularity, roundUp(span.end(), granularity)}) {
            const auto above = pages_.lower_bound(cut);
            if (Page* page = above != pages_.begin() ? &std::prev(above)->second : nullptr;
                page != nullptr && cut < page->end() && page->aliases == 0) {
                pages_.emplace_hint(above, cut, Page{{cut, page->end() - cut}, 0, page->range});
                page->size = cut - page->address;
                ++page->range->pages;
                mappings_.add(1);
            }
        }
    }
}

void PageTable::joinPages(std::span<const Span> spans) noexcept {
    assert(pagesAwakeBelow_ == 0);
    const std::size_t largest = std::min(Tuning::largestPageBytes, sleepingBytes_ / Tuning::joinedPageShareOfPool);
    for (const Span span : spans) {
        Page* last = nullptr;
        for (auto at = pages_.lower_bound(span.address); at != pages_.end() && span.contains(at->second);) {
            Page& page = at->second;
            if (last == nullptr || page.range->kept || last->aliases + page.aliases != 0 ||
                last->size + page.size > largest) {
                last = &page;
                ++at;
                continue;
            }
            assert(last->end() == page.address && last->range == page.range);
            last->size += page.size;
            --page.range->pages;
            mappings_.subtract(1);
            at = pages_.erase(at);
        }
    }
}

void PageTable::wakePagesBelow(Address end) {
    for (auto at = pages_.lower_bound(pagesAwakeBelow_); at != pages_.end() && at->first < end; ++at) {
        Page& page = at->second;
        giveMemory(page);
        pagesAwakeBelow_ = page.end();
        sleepingBytes_ -= page.size;
        source_->enable(page.address, page.size);
    }
}

void PageTable::wakeStitches() {
    assert(sleepingBytes_ == 0);
    for (const auto& [address, stitch] : stitches_) {
        mapStitch(*stitch);
        stitchesAwakeBelow_ = stitch->mapping.end();
    }
}

void PageTable::finishWaking() noexcept {
    assert(sleepingBytes_ == 0);
    pagesAwakeBelow_ = stitchesAwakeBelow_ = everyAddress;
    asleep_ = false;
    quota_->notePeak();
}

} // namespace Mila::Dnn::Compute::Detail
