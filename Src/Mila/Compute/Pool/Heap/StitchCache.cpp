#include <Mila/Compute/Pool/Heap/StitchCache.hpp>

namespace Mila::Dnn::Compute::Detail {

/// Points the leading pieces at the holes around them. `locate(span)` finds the hole where a hint is stale.
template <class Locate>
bool StitchCache::usable(Stitch& stitch, std::size_t size, const SpanFilter& filter, Locate locate) {
    if (stitch.piecesInUse != 0 || stitch.view.size < size) {
        return false;
    }
    for (auto piece = stitch.pieces.begin(); size > 0; ++piece) {
        const Span part{piece->address, std::min(size, piece->size)};
        if (piece->block == nullptr || !piece->block->free || !piece->block->contains(part)) {
            piece->block = locate(part);
        }
        if (piece->block == nullptr || !filter.allows(part)) {
            return false;
        }
        size -= part.size;
    }
    return true;
}

Stitch* StitchCache::findAt(Address view, std::size_t size, const SpanFilter& filter, std::size_t mostHoles) {
    const auto found = byView_.find(view);
    const auto locate = [&](Span part) { return heap_->holeAround(part, mostHoles); };
    return found != byView_.end() && usable(*found->second, size, filter, locate) ? found->second : nullptr;
}

Stitch* StitchCache::findAny(std::size_t size, const SpanFilter& filter) {
    std::array<Block*, Tuning::holesInStitchSearch> largest; // NOLINT(*-member-init): filled when first needed.
    std::size_t count = 0;
    const auto locate = [&](Span part) -> Block* {
        if (count == 0) {
            heap_->visitLargest([&](Block& hole) { return largest[count++] = &hole, count < largest.size(); });
            std::ranges::sort(std::span(largest).first(count), {}, &Block::address);
        }
        const auto holes = std::span(largest).first(count);
        const auto above = std::ranges::upper_bound(holes, part.address, {}, &Block::address);
        return above != holes.begin() && above[-1]->contains(part) ? above[-1] : nullptr;
    };
    Stitch* best = nullptr;
    for (Stitch& stitch : stitches_) {
        if ((best == nullptr || stitch.view.size < best->view.size) && usable(stitch, size, filter, locate)) {
            best = &stitch;
        }
    }
    return best;
}

Block* StitchCache::take(Stitch& stitch, std::size_t size) {
    assert(stitch.piecesInUse == 0 && size <= stitch.view.size);
    heap_->reserveRecords(2 * stitch.pieces.size());
    while (size > 0) {
        Stitch::Piece& piece = stitch.pieces[stitch.piecesInUse++];
        while (piece.block->address > piece.address) { // An earlier piece has split its hole.
            piece.block = piece.block->before;
        }
        piece.block = heap_->take(piece.block, Span{piece.address, std::min(size, piece.size)});
        size -= piece.block->size;
    }
    stitch.lastUse = ++uses_;
    Block* first = stitch.pieces.front().block;
    first->stitch = &stitch;
    first->key = stitch.view.address;
    return first;
}

void StitchCache::give(Block* first) noexcept {
    Stitch& stitch = *std::exchange(first->stitch, nullptr);
    for (std::size_t i = 0; i < stitch.piecesInUse; ++i) {
        stitch.pieces[i].block = heap_->give(stitch.pieces[i].block);
    }
    stitch.piecesInUse = 0;
}

void StitchCache::add(Stitches& stitches) noexcept {
    for (Stitch& stitch : stitches) {
        stitch.lastUse = ++uses_;
        mappedPages_ += stitch.pages.size();
        mappedBytes_ += stitch.mapping.size;
    }
    stitches_.splice(stitches_.end(), stitches);
}

void StitchCache::evict(std::size_t mostBytes, Stitches& evicted) noexcept {
    while (mappedBytes_ > mostBytes || full()) {
        const auto age = [](const Stitch& stitch) { return std::pair(stitch.piecesInUse != 0, stitch.lastUse); };
        const auto oldest = std::ranges::min_element(stitches_, {}, age);
        if (oldest->piecesInUse != 0) {
            return;
        }
        mappedPages_ -= oldest->pages.size();
        mappedBytes_ -= oldest->mapping.size;
        byView_.erase(oldest->view.address);
        evicted.splice(evicted.end(), stitches_, oldest);
    }
    if (stitches_.empty()) {
        removeAll(evicted);
    }
}

void StitchCache::removeAll(Stitches& removed) noexcept {
    removed.splice(removed.end(), stitches_);

    byView_ = decltype(byView_)();
    mappedPages_ = mappedBytes_ = 0;
}

void StitchCache::forgetHints() noexcept {
    for (Stitch& stitch : stitches_) {
        for (Stitch::Piece& piece : std::span(stitch.pieces).subspan(stitch.piecesInUse)) {
            piece.block = nullptr;
        }
    }
}

void StitchCache::validate() const {
    std::size_t pages = 0;
    for (const Stitch& stitch : stitches_) {
        std::size_t bytes = 0;
        for (std::size_t index = 0; const Stitch::Piece& piece : stitch.pieces) {
            ensure(index++ >= stitch.piecesInUse || (!piece.block->free && piece.contains(*piece.block)),
                   "a stitch in use has its pieces");
            bytes += piece.size;
        }
        ensure(bytes == stitch.view.size && stitch.mapping.contains(stitch.view), "a stitch's view is its pieces");
        pages += stitch.pages.size();
    }
    ensure(pages == mappedPages_, "the stitched pages are counted");
}

} // namespace Mila::Dnn::Compute::Detail
