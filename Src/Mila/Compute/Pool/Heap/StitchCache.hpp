#pragma once

#include <Mila/Compute/Pool/Heap/ExtentHeap.hpp>
#include <Mila/Compute/Pool/Timeline.hpp>

#include <list>
#include <unordered_map>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

struct Page;

/// Pieces of a heap, mapped a second time side by side. Only the outer ends may lie inside a page.
struct Stitch {
    struct Piece : Span {
        Block* block = nullptr; ///< In use: the piece's block. Idle: a hint at the hole around it.
    };

    Span view; ///< The pieces, at their second address.
    Span mapping; ///< The whole pages around the view.
    std::vector<Piece> pieces;
    std::vector<Page*> pages;
    std::size_t piecesInUse = 0;
    std::uint64_t lastUse = 0;
    FencePair lastWork; ///< They must pass before the view is unmapped.
};

/// Stitches move between lists without allocating.
using Stitches = std::list<Stitch>;

/// Calls `visit` on each span of the heap that a used block stands for.
template <class Visitor> void forEachPiece(Block* block, Visitor visit) {
    if (block->stitch == nullptr) {
        return visit(block);
    }
    for (std::size_t i = 0; i < block->stitch->piecesInUse; ++i) {
        visit(block->stitch->pieces[i].block);
    }
}

/// Keeps a heap's stitches, and serves a request from one whose leading pieces are free.
class StitchCache {
public:
    explicit StitchCache(ExtentHeap& heap) noexcept : heap_(&heap) {}

    /// The stitch with that view, if it was noted and can serve.
    Stitch* findAt(Address view, std::size_t size, const SpanFilter& filter,
                   std::size_t mostHoles = Tuning::holesInStitchSearch);

    /// The smallest stitch that can serve.
    Stitch* findAny(std::size_t size, const SpanFilter& filter);

    /// Uses a stitch whose hints are right, as they are when it has just been found.
    Block* take(Stitch& stitch, std::size_t size);

    /// Lets `findAt` find it.
    void note(Stitch& stitch) { byView_[stitch.view.address] = &stitch; }

    void give(Block* first) noexcept;

    /// Takes all of these, used or not.
    void add(Stitches& stitches) noexcept;

    [[nodiscard]] bool full() const noexcept {
        return stitches_.size() >= Tuning::mostStitches || mappedPages_ >= Tuning::mostStitchedPages;
    }

    /// Calls `visit` on each stitched block.
    template <class Visitor> void forEachUsed(Visitor visit) const {
        for (const Stitch& stitch : stitches_) {
            if (stitch.piecesInUse != 0) {
                visit(stitch.pieces.front().block);
            }
        }
    }

    /// Moves idle stitches to `evicted`, least recently used first, while it is full or maps more than `mostBytes`.
    void evict(std::size_t mostBytes, Stitches& evicted) noexcept;

    /// Moves every stitch to `removed`, used or not.
    void removeAll(Stitches& removed) noexcept;

    /// Call it before the heap frees records.
    void forgetHints() noexcept;

    void validate() const;

    [[nodiscard]] std::size_t bytes() const noexcept {
        return stitches_.size() * sizeof(Stitch) + mappedPages_ * sizeof(Stitch::Piece);
    }

private:
    template <class Locate> bool usable(Stitch& stitch, std::size_t size, const SpanFilter& filter, Locate locate);

    ExtentHeap* heap_;
    Stitches stitches_;

    std::unordered_map<Address, Stitch*> byView_;
    std::size_t mappedPages_ = 0;
    std::size_t mappedBytes_ = 0;
    std::uint64_t uses_ = 0;
};

} // namespace Mila::Dnn::Compute::Detail
