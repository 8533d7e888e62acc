#pragma once

#include <Mila/Compute/Pool/Counter.hpp>
#include <Mila/Compute/Pool/Heap/BlockTable.hpp>
#include <Mila/Compute/Pool/Heap/Heap.hpp>
#include <Mila/Compute/Pool/Invariant.hpp>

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
        Block* start = makeEdge(extent.address, extent.origin);
        Block* end = makeEdge(extent.end(), extent.origin);
        link(start, block);
        link(block, end);
        join(start, end);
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
            link(block->before, makeEdge(extent.address, extent.origin));
            ends_.insert(block->before->after);
        }
        if (Block* edge = takeEdge(ends_, extent.end(), extent.origin)) {
            store().put(edge);
        } else {
            link(makeEdge(extent.end(), extent.origin), block->after);
            starts_.insert(block->after->before);
        }
        store().put(block);
        restoreTop();
        return extent;
    }

    /// Takes over all of another heap, used blocks too, with their records. The other must then be destroyed.
    void absorb(ExtentHeap& other) noexcept {
        setTop(nullptr);
        store().absorb(other.store());
        bytes_.add(other.bytes());
        other.starts_.drain([this](Block* start) {
            Block* holes = nullptr;
            Block* block = start->after;
            for (; block->size != 0; block = block->after) {
                if (std::exchange(block->free, false)) {
                    block->next = std::exchange(holes, block);
                }
            }
            join(start, block);
            while (holes != nullptr) {
                give(std::exchange(holes, holes->next));
            }
        });
        restoreTop();
    }

    template <class Visitor> void forEachExtent(Visitor visit) const {
        starts_.forEach([&](const Block& start) {
            const Block* end = start.after;
            while (end->size != 0) {
                end = end->after;
            }
            visit(Span{start.key, end->key - start.key});
        });
    }

    /// Returns the memory of unused records. No hint at a record may be kept.
    void shrinkRecords() noexcept {
        store().shrink();
        starts_.shrink();
        ends_.shrink();
    }

    /// Throws `std::logic_error` if an invariant is broken. Returns the used bytes.
    std::size_t validate() {
        std::size_t used = 0;
        std::size_t free = 0;
        starts_.forEach([&](const Block& start) {
            Address at = start.key;
            const Block* block = start.after;
            for (; block->size != 0; at += block->size, block = block->after) {
                ensure(block->address == at && block->origin == start.origin && block->before->after == block,
                       "blocks tile their extent");
                ensure(!block->free || (!block->after->free && isBinned(*block)), "holes are merged and binned");
                (block->free ? free : used) += block->size;
            }
            const Block* touching = *starts_.find(at);
            ensure(*ends_.find(at) == block && (touching == nullptr || touching->origin != start.origin),
                   "extents that touch are merged");
        });
        ensure(starts_.size() == ends_.size() && used + free == bytes(), "a heap's size is that of its blocks");
        visitLargest([&free](const Block& hole) { return free -= hole.size, true; });
        ensure(free == 0, "the bins hold the holes and nothing else");
        return used;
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
    /// Adds the run of used blocks between two edges, which merges with the extents that it touches.
    void join(Block* start, Block* end) noexcept {
        if (Block* edge = takeEdge(ends_, start->key, start->origin)) {
            link(edge->before, start->after);
            store().put(edge);
            store().put(start);
        } else {
            starts_.insert(start);
        }
        if (Block* edge = takeEdge(starts_, end->key, end->origin)) {
            link(end->before, edge->after);
            store().put(edge);
            store().put(end);
        } else {
            ends_.insert(end);
        }
    }

    Block* makeEdge(Address address, const Origin* origin) {
        Block* edge = store().get();
        edge->size = 0;
        edge->origin = origin;
        edge->key = address;

        return edge;
    }

    static Block* takeEdge(BlockTable& edges, Address address, const Origin* origin) {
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
