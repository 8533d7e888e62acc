#pragma once

#include <Mila/Compute/Pool/ExtentHeap.hpp>

#include <algorithm>
#include <cassert>
#include <memory>
#include <unordered_map>
#include <utility>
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
};

/// Keeps a heap's stitches, and serves a request from one whose leading pieces are free.
///
/// It remembers which stitch served which state of the heap. When a workload repeats, it makes the
/// same choices although the heap has grown since, and so needs no new stitch.
class StitchCache {
public:
    using State = std::uint64_t;

    explicit StitchCache(ExtentHeap& heap) noexcept : heap_(&heap) {}

    /// Uses the stitch that served this state before, if it still can.
    Block* takeRemembered(State state, std::size_t size) {
        const auto found = choices_.find(state);
        Stitch* stitch = found != choices_.end() ? slots_[found->second].get() : nullptr;
        return stitch != nullptr && usable(*stitch, size) ? take(*stitch, size) : nullptr;
    }

    /// Uses the smallest stitch that can serve, and remembers the choice.
    Block* takeAny(State state, std::size_t size) {
        const std::unique_ptr<Stitch>* best = nullptr;
        for (const auto& slot : slots_) {
            if (slot && (best == nullptr || slot->view.size < (*best)->view.size) && usable(*slot, size)) {
                best = &slot;
            }
        }
        if (best == nullptr) {
            return nullptr;
        }
        if (choices_.size() >= mostChoices) {
            choices_.clear();
        }
        choices_[state] = static_cast<std::size_t>(best - slots_.data());
        return take(**best, size);
    }

    void give(Block* first) noexcept {
        Stitch& stitch = *std::exchange(first->stitch, nullptr);
        for (std::size_t i = 0; i < stitch.piecesInUse; ++i) {
            stitch.pieces[i].block = heap_->give(stitch.pieces[i].block);
        }
        stitch.piecesInUse = 0;
    }

    /// Makes room for `add`.
    void reserve() {
        if (count_ == slots_.size()) {
            slots_.emplace_back();
        }
    }

    void add(std::unique_ptr<Stitch> stitch) noexcept {
        assert(count_ < slots_.size());
        stitch->lastUse = ++clock_;
        mappedPages_ += stitch->pages.size();
        mappedBytes_ += stitch->mapping.size;
        ++count_;
        *std::ranges::find(slots_, std::unique_ptr<Stitch>()) = std::move(stitch);
    }

    /// Removes the idle stitch that was used longest ago, if the cache is full or maps more than `mostBytes`.
    std::unique_ptr<Stitch> evict(std::size_t mostBytes) noexcept {
        if (mappedBytes_ <= mostBytes && count_ < mostStitches && mappedPages_ < mostPages) {
            return nullptr;
        }
        std::unique_ptr<Stitch>* oldest = nullptr;
        for (auto& slot : slots_) {
            if (slot && slot->piecesInUse == 0 && (oldest == nullptr || slot->lastUse < (*oldest)->lastUse)) {
                oldest = &slot;
            }
        }
        if (oldest == nullptr) {
            return nullptr;
        }
        mappedPages_ -= (*oldest)->pages.size();
        mappedBytes_ -= (*oldest)->mapping.size;
        --count_;
        return std::move(*oldest);
    }

    /// Removes every stitch, used or not.
    std::vector<std::unique_ptr<Stitch>> release() && noexcept {
        std::erase(slots_, nullptr);
        return std::move(slots_);
    }

    [[nodiscard]] std::size_t bytes() const noexcept {
        return count_ * sizeof(Stitch) + (mappedPages_ + choices_.size()) * sizeof(Stitch::Piece);
    }

private:
    static constexpr std::size_t mostStitches = 512;
    static constexpr std::size_t mostPages = 16384;
    static constexpr std::size_t mostChoices = 32768;

    /// Points the piece at the free block around its first `size` bytes, if there is one.
    bool locate(Stitch::Piece& piece, std::size_t size) const {
        const Span wanted{piece.address, size};
        const auto holds = [wanted](const Block& hole) { return hole.contains(wanted); };
        if (piece.block == nullptr || !piece.block->free || !holds(*piece.block)) {
            piece.block = heap_->findIf(size, holds);
        }
        return piece.block != nullptr;
    }

    bool usable(Stitch& stitch, std::size_t size) const {
        if (stitch.piecesInUse != 0 || stitch.view.size < size) {
            return false;
        }
        for (auto piece = stitch.pieces.begin(); size > 0; ++piece) {
            const std::size_t part = std::min(size, piece->size);
            if (!locate(*piece, part)) {
                return false;
            }
            size -= part;
        }
        return true;
    }

    Block* take(Stitch& stitch, std::size_t size) {
        heap_->reserveRecords(2 * stitch.pieces.size());
        while (size > 0) {
            Stitch::Piece& piece = stitch.pieces[stitch.piecesInUse++];
            const std::size_t part = std::min(size, piece.size);
            locate(piece, part); // An earlier piece may have split its hole.
            piece.block = heap_->take(piece.block, Span{piece.address, part});
            size -= part;
        }
        stitch.lastUse = ++clock_;
        Block* first = stitch.pieces.front().block;
        first->stitch = &stitch;
        first->key = stitch.view.address;
        return first;
    }

    ExtentHeap* heap_;
    std::vector<std::unique_ptr<Stitch>> slots_;
    std::unordered_map<State, std::size_t> choices_; ///< To a slot, which may have been refilled since.
    std::size_t count_ = 0;
    std::size_t mappedPages_ = 0;
    std::size_t mappedBytes_ = 0;
    std::uint64_t clock_ = 0;
};

} // namespace Mila::Dnn::Compute::Detail
