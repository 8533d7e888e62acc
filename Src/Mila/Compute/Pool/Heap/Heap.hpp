#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Pool/Heap/Bins.hpp>
#include <Mila/Compute/Pool/Heap/BlockStore.hpp>
#include <Mila/Compute/Pool/Tuning.hpp>

#include <algorithm>
#include <cassert>

namespace Mila::Dnn::Compute::Detail {

/// Splits, merges and finds free blocks in constant time (two-level segregated fit).
///
/// No two free blocks are neighbours. Every free block is in the bin of its size, except the *tail*:
/// the one that touches the edge at which the heap grows. Searches ignore the tail, so what they
/// find does not depend on how far the heap has grown, and a repeated workload repeats its layout.
class Heap {
public:
    /// A free block of at least `size`, close to it. Null if there is none but the tail.
    [[nodiscard, MILA_COMPUTE_INLINE]] Block* find(std::size_t size) noexcept {
        const Bins::Index bin = Bins::of(size);
        std::size_t tries = Tuning::holesInQuickSearch;
        for (Block* block = bins_.first(bin); block != bins_.end() && tries-- > 0; block = block->next) {
            if (block->size >= size) {
                return block;
            }
        }
        return bins_.firstAbove(bin);
    }

    [[nodiscard]] Block* tail() const noexcept {
        return top_ != nullptr && top_->before->free ? top_->before : nullptr;
    }

    /// Uses the first `size` bytes of a free block.
    [[MILA_COMPUTE_INLINE]] Block* take(Block* hole, std::size_t size) {
        assert(hole->free && size != 0 && size <= hole->size);
        if (hole->size == size) {
            bins_.remove(hole);
            hole->free = false;
            return hole;
        }
        Block* front = store_.get();
        front->address = hole->address;
        front->size = size;
        front->origin = hole->origin;
        link(hole->before, front);
        link(front, hole);
        hole->address += size;
        resize(hole, hole->size - size);
        return front;
    }

    /// Uses a span that lies anywhere in a free block. The record `hole` is then what lies beyond it, if anything does.
    Block* take(Block* hole, Span span) {
        assert(hole->contains(span));
        if (span.address == hole->address) {
            return take(hole, span.size);
        }
        store_.reserve(2);
        Block* lead = take(hole, span.address - hole->address);
        Block* taken = take(hole, span.size);
        give(lead);
        return taken;
    }

    /// Frees a used block, and returns the free block that it is now part of.
    [[MILA_COMPUTE_INLINE]] Block* give(Block* block) noexcept {
        assert(!block->free && !block->onLoan && !block->usedElsewhere && block->fences == 0);
        Block* const before = block->before;
        Block* const after = block->after;
        std::size_t size = block->size;
        if (before->free) {
            bins_.remove(before);
            size += before->size;
            block->address = before->address;
            link(before->before, block);
            store_.put(before);
        }
        if (after->free) {
            after->address = block->address;
            link(block->before, after);
            store_.put(block);
            resize(after, after->size + size);
            return after;
        }
        block->size = size;
        block->free = true;
        bins_.add(block, binOf(block, size));
        return block;
    }

    /// Makes the first `size` bytes of a used block a used block of their own.
    Block* splitFront(Block* block, std::size_t size) {
        assert(size != 0 && size < block->size);
        Block* front = store_.get();
        static_cast<Extent&>(*front) = {{block->address, size}, block->origin};
        link(block->before, front);
        link(front, block);
        block->address += size;
        block->size -= size;
        return front;
    }

    /// Of the first `most` free blocks from about `size` up, and then the tail, the first for which `test` holds.
    template <class Test> Block* findIf(std::size_t size, std::size_t most, Test test) {
        const Bins::Index below = Bins::of(std::max<std::size_t>(size, 1)) - 1;
        for (Block* first = bins_.firstAbove(below); first != nullptr && most != 0;
             first = bins_.firstAbove(first->bin)) {
            for (Block* block = first; block != bins_.end() && most != 0; block = block->next, --most) {
                if (test(*block)) {
                    return block;
                }
            }
        }
        Block* last = tail();
        return last != nullptr && test(*last) ? last : nullptr;
    }

    /// The free block around `span`, if it is the tail or among the first `most` from about `least` bytes up.
    Block* holeAround(Span span, std::size_t most, std::size_t least = 0) {
        return findIf(std::max(span.size, least), most, [span](const Block& hole) { return hole.contains(span); });
    }

    /// Calls `visit` on the tail, and then on the other free blocks from the largest down, while it returns true.
    template <class Visitor> void visitLargest(Visitor visit) {
        if (Block* last = tail(); last != nullptr && !visit(*last)) {
            return;
        }
        for (Block* first = bins_.firstBelow(Bins::top); first != nullptr; first = bins_.firstBelow(first->bin)) {
            for (Block* block = first; block != bins_.end(); block = block->next) {
                if (!visit(*block)) {
                    return;
                }
            }
        }
    }

    /// Makes sure that the calls that follow can have so many records, and so do not throw.
    void reserveRecords(std::size_t count) { store_.reserve(count); }

    [[nodiscard]] std::size_t recordBytes() const noexcept { return store_.bytes(); }

protected:
    static void link(Block* before, Block* after) noexcept {
        before->after = after;
        after->before = before;
    }

    /// Names the edge block at which the heap grows; null for none.
    void setTop(Block* edge) noexcept {
        Block* const oldTail = tail();
        top_ = edge;
        for (Block* hole : {oldTail, tail()}) {
            if (hole != nullptr) {
                resize(hole, hole->size);
            }
        }
    }

    BlockStore& store() noexcept { return store_; }

    [[nodiscard]] bool isBinned(const Block& hole) const noexcept {
        return *hole.link == &hole && hole.bin == binOf(&hole, hole.size);
    }

private:
    [[nodiscard]] Bins::Index binOf(const Block* hole, std::size_t size) const noexcept {
        return hole->after == top_ ? Bins::aside : Bins::of(size);
    }

    [[MILA_COMPUTE_INLINE]] void resize(Block* hole, std::size_t size) noexcept {
        hole->size = size;
        if (const Bins::Index bin = binOf(hole, size); bin != hole->bin) {
            bins_.remove(hole);
            bins_.add(hole, bin);
        }
    }

    BlockStore store_;
    Block* top_ = nullptr;
    Bins bins_;
};

} // namespace Mila::Dnn::Compute::Detail
