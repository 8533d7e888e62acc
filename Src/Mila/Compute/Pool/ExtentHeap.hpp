#pragma once

#include <Mila/Compute/Pool/BlockTable.hpp>
#include <Mila/Compute/Pool/Heap.hpp>

namespace Mila::Dnn::Compute::Detail {

/// A heap that address ranges can join and leave. Ranges that touch merge into one extent.
class ExtentHeap : public Heap {
public:
    /// The most records that `add` or `remove` takes.
    static constexpr std::size_t recordsToMove = 3;

    /// Adds a range, as one used block. If it throws, nothing has changed.
    Block* add(Extent extent) {
        reserveRecords(recordsToMove);
        setTop(nullptr);
        bytes_.add(extent.size);
        Block* block = store().get();
        static_cast<Extent&>(*block) = extent;
        if (Block* edge = takeEdge(ends_, extent.address, extent.origin)) {
            link(edge->before, block);
            store().put(edge);
        } else {
            link(makeEdge(starts_, extent.address, extent.origin), block);
        }
        if (Block* edge = takeEdge(starts_, extent.end(), extent.origin)) {
            link(block, edge->after);
            store().put(edge);
        } else {
            link(block, makeEdge(ends_, extent.end(), extent.origin));
        }
        restoreTop();
        return block;
    }

    /// Takes part of a free block out of the heap. If it throws, nothing has changed.
    Extent remove(Block* hole, Span span) {
        reserveRecords(2 + recordsToMove);
        Block* const block = take(hole, span);
        setTop(nullptr);
        const Extent extent = *block;
        bytes_.subtract(extent.size);
        if (Block* edge = takeEdge(starts_, extent.address, extent.origin)) {
            store().put(edge);
        } else {
            link(block->before, makeEdge(ends_, extent.address, extent.origin));
        }
        if (Block* edge = takeEdge(ends_, extent.end(), extent.origin)) {
            store().put(edge);
        } else {
            link(makeEdge(starts_, extent.end(), extent.origin), block->after);
        }
        store().put(block);
        restoreTop();
        return extent;
    }

    /// Makes the heap grow at this address, whenever an extent of its own ends there.
    void growAt(Address address) {
        topAddress_ = address;
        restoreTop();
    }

    /// Whether the block is the first or last of its extent.
    static bool atEdge(const Block& block) noexcept { return block.before->size == 0 || block.after->size == 0; }

    /// All that it has, used or free. Any thread may ask.
    [[nodiscard]] std::size_t bytes() const noexcept { return bytes_.get(); }

    /// Where the tail starts, or would if the heap grew.
    [[nodiscard]] Address frontier() const noexcept {
        const Block* last = tail();
        return last != nullptr ? last->address : topAddress_;
    }

private:
    Block* makeEdge(BlockTable& edges, Address address, void* origin) {
        Block* edge = store().get();
        edge->size = 0;
        edge->origin = origin;
        edge->key = address;
        edges.insert(edge);
        return edge;
    }

    static Block* takeEdge(BlockTable& edges, Address address, const void* origin) {
        Block** found = edges.find(address);
        return *found != nullptr && (*found)->origin == origin ? edges.erase(found) : nullptr;
    }

    void restoreTop() { setTop(*ends_.find(topAddress_)); }

    Counter bytes_;
    BlockTable starts_;
    BlockTable ends_;
    Address topAddress_ = 0;
};

} // namespace Mila::Dnn::Compute::Detail
