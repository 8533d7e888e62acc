#pragma once

#include <Mila/Compute/Pool/Block.hpp>

#include <array>
#include <bit>

namespace Mila::Dnn::Compute::Detail {

/// Splits, merges and finds free blocks in constant time (two-level segregated fit).
///
/// No two free blocks are neighbours. Every free block is in the bin of its size, except the *tail*:
/// the one that touches the edge at which the heap grows. Searches ignore the tail, so what they
/// find does not depend on how far the heap has grown, and a repeated workload repeats its layout.
class Heap {
public:
    explicit Heap(BlockStore& store) noexcept : store_(&store) {}

    /// A free block of at least `size`, close to it. Null if there is none but the tail.
    [[nodiscard]] Block* find(std::size_t size) const noexcept {
        const unsigned bin = binOf(size);
        int tries = triesInOwnBin;
        for (Block* block = bins_[bin]; block != nullptr && tries-- > 0; block = block->next) {
            if (block->size >= size) {
                return block;
            }
        }
        return firstFrom(bin + 1);
    }

    [[nodiscard]] Block* tail() const noexcept {
        return top_ != nullptr && top_->before->free ? top_->before : nullptr;
    }

    /// Uses the first `size` bytes of a free block.
    [[gnu::always_inline]] Block* take(Block* hole, std::size_t size) {
        if (hole->size == size) {
            unbin(hole);
            hole->free = false;
            return hole;
        }
        Block* front = store_->get();
        front->address = hole->address;
        front->size = size;
        front->origin = hole->origin;
        link(hole->before, front);
        link(front, hole);
        hole->address += size;
        resize(hole, hole->size - size);
        return front;
    }

    /// Uses a span that lies anywhere in a free block.
    Block* take(Block* hole, Span span) {
        if (span.address == hole->address) {
            return take(hole, span.size);
        }
        Block* lead = take(hole, span.address - hole->address);
        Block* taken = take(hole, span.size);
        give(lead);
        return taken;
    }

    /// Frees a used block, and returns the free block that it is now part of.
    [[gnu::always_inline]] Block* give(Block* block) noexcept {
        Block* const before = block->before;
        Block* const after = block->after;
        std::size_t size = block->size;
        if (before->free) {
            unbin(before);
            size += before->size;
            block->address = before->address;
            link(before->before, block);
            store_->put(before);
        }
        if (after->free) {
            after->address = block->address;
            link(block->before, after);
            store_->put(block);
            resize(after, after->size + size);
            return after;
        }
        block->size = size;
        block->free = true;
        bin(block);
        return block;
    }

    /// Joins a used block and the used block after it.
    void absorbNext(Block* block) noexcept {
        Block* const after = block->after;
        block->size += after->size;
        link(block, after->after);
        store_->put(after);
    }

    /// The first free block of about `size` or more, the tail last, for which `test` holds.
    template <class Test> Block* findIf(std::size_t size, Test test) const {
        for (Block* first = firstFrom(binOf(size)); first != nullptr; first = firstFrom(first->bin + 1U)) {
            for (Block* block = first; block != nullptr; block = block->next) {
                if (test(*block)) {
                    return block;
                }
            }
        }
        Block* last = tail();
        return last != nullptr && test(*last) ? last : nullptr;
    }

    /// A free block of at least `size`, if there is any: the tail, or one that `find` passed over.
    [[nodiscard]] Block* findThoroughly(std::size_t size) const {
        return findIf(size, [size](const Block& hole) { return hole.size >= size; });
    }

protected:
    static void link(Block* before, Block* after) noexcept {
        before->after = after;
        after->before = before;
    }

    /// Names the edge block at which the heap grows; null for none.
    void setTop(Block* edge) noexcept {
        Block* const oldTail = tail();
        top_ = nullptr;
        if (oldTail != nullptr) {
            bin(oldTail);
        }
        if (edge != nullptr && edge->before->free) {
            unbin(edge->before);
        }
        top_ = edge;
    }

    [[nodiscard]] BlockStore& store() const noexcept { return *store_; }

private:
    static constexpr unsigned stepBits = 5; // 32 bins for each doubling.
    static constexpr unsigned words = 24; // Sizes below 2^51.
    static constexpr int triesInOwnBin = 4;

    static unsigned binOf(std::size_t size) noexcept {
        const auto shift = static_cast<unsigned>(std::bit_width(size | (1U << stepBits))) - 1 - stepBits;
        return (shift << stepBits) + static_cast<unsigned>(size >> shift);
    }

    [[nodiscard]] Block* firstFrom(unsigned bin) const noexcept {
        unsigned word = bin / 64;
        std::uint64_t bits = filled_[word] & (~std::uint64_t{0} << (bin % 64));
        if (bits == 0) {
            const std::uint32_t later = filledWords_ & (~1U << word);
            if (later == 0) {
                return nullptr;
            }
            word = static_cast<unsigned>(std::countr_zero(later));
            bits = filled_[word];
        }
        return bins_[word * 64 + static_cast<unsigned>(std::countr_zero(bits))];
    }

    [[gnu::always_inline]] void resize(Block* hole, std::size_t size) noexcept {
        hole->size = size;
        if (binOf(size) != hole->bin) {
            unbin(hole);
            bin(hole);
        }
    }

    [[gnu::always_inline]] void bin(Block* hole) noexcept {
        if (hole->after == top_) {
            return;
        }
        const unsigned index = binOf(hole->size);
        hole->bin = static_cast<std::uint16_t>(index);
        hole->previous = nullptr;
        hole->next = bins_[index];
        if (hole->next != nullptr) {
            hole->next->previous = hole;
        }
        bins_[index] = hole;
        filled_[index / 64] |= std::uint64_t{1} << (index % 64);
        filledWords_ |= 1U << (index / 64);
    }

    [[gnu::always_inline]] void unbin(Block* hole) noexcept {
        if (hole->after == top_) {
            return;
        }
        const unsigned index = hole->bin;
        if (hole->next != nullptr) {
            hole->next->previous = hole->previous;
        }
        (hole->previous != nullptr ? hole->previous->next : bins_[index]) = hole->next;
        filled_[index / 64] &= ~(std::uint64_t{bins_[index] == nullptr} << (index % 64));
        filledWords_ &= ~(std::uint32_t{filled_[index / 64] == 0} << (index / 64));
    }

    BlockStore* store_;
    Block* top_ = nullptr;
    std::uint32_t filledWords_ = 0;
    std::array<std::uint64_t, words> filled_{};
    std::array<Block*, std::size_t{words} * 64> bins_{};
};

} // namespace Mila::Dnn::Compute::Detail
