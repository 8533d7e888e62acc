#pragma once

#include <Mila/Compute/Pool/BlockTable.hpp>
#include <Mila/Compute/Pool/ExtentHeap.hpp>
#include <Mila/Compute/Pool/StitchCache.hpp>

namespace Mila::Dnn::Compute::Detail {

/// The memory of one lane, and where each block goes in it. Not thread-safe; calls no driver.
/// A call that finds no host memory for its records throws, and loses nothing.
class Arena {
public:
    Arena() = default;
    Arena(const Arena&) = delete;
    Arena& operator=(const Arena&) = delete;
    ~Arena() = default;

    /// How much a request needs when no hole fits it.
    static std::size_t footprint(std::size_t size) noexcept { return size < smallBytes ? pocketBytes : size; }

    /// Whether a stitch may serve the request.
    static bool takesStitches(std::size_t size) noexcept { return size >= smallBytes; }

    /// Serves the request from a hole. Null if none fits.
    [[gnu::always_inline]] Block* takeHole(std::size_t size) {
        Block* hole = heap_.find(size);
        return hole != nullptr ? place(hole, size) : nullptr;
    }

    /// After `takeHole` failed: serves it from a stitch or the tail. Null if neither can.
    /// `state` tells this moment of the workload from others.
    [[gnu::noinline]] Block* takeElsewhere(std::size_t size, std::uint64_t state) {
        state = (state * 0x9E3779B97F4A7C15U + heap_.frontier()) * 0xC2B2AE3D27D4EB4FU + size;
        if (Block* stitched = stitches_.takeRemembered(state, size)) {
            return stitched;
        }
        if (Block* hole = heap_.findThoroughly(footprint(size))) {
            return place(hole, size);
        }
        return takesStitches(size) ? stitches_.takeAny(state, size) : nullptr;
    }

    /// Serves the request from any free block that fits, for when the arena cannot grow.
    Block* takeTightly(std::size_t size) {
        Block* hole = heap_.findThoroughly(size);
        return hole != nullptr ? place(hole, size) : nullptr;
    }

    /// Narrows a block that was taken with `alignment` to spare, to `size` bytes that have it. If that throws, the
    /// block is free.
    Block* align(Block* block, std::size_t size, std::size_t alignment) {
        const Address aligned = roundUp(block->key, alignment);
        if (block->stitch == nullptr) {
            block = heap_.take(heap_.give(block), Span{aligned, size});
        }
        block->key = aligned;
        return block;
    }

    [[gnu::always_inline]] void give(Block* block) noexcept {
        if (block->stitch != nullptr) [[unlikely]] {
            stitches_.give(block);
        } else {
            heap_.give(block);
        }
    }

    /// The free blocks from about `size` up, smallest first and the tail last.
    [[nodiscard]] std::vector<Block*> holes(std::size_t size = 0) {
        std::vector<Block*> all;
        heap_.findIf(size, [&all](Block& hole) {
            all.push_back(&hole);
            return false;
        });
        return all;
    }

    /// Adds free memory.
    void receive(Extent extent) { heap_.give(heap_.add(extent)); }

    /// Adds memory that is one used block, whose key is its first aligned address.
    Block* receiveInUse(Extent extent, std::size_t alignment) {
        Block* block = heap_.add(extent);
        block->key = roundUp(block->address, alignment);
        return block;
    }

    /// Moves part of a free block to another arena, and returns its size.
    std::size_t hand(Block* hole, Span span, Arena& to) {
        to.heap_.reserveRecords(ExtentHeap::recordsToMove);
        to.receive(heap_.remove(hole, span));
        return span.size;
    }

    /// Moves one hole's worth of `size`, or else the largest holes up to `missing`.
    void handEnough(std::size_t size, std::size_t missing, std::size_t granularity, Arena& to) {
        if (Block* hole = heap_.findThoroughly(size)) {
            const Address end = std::min(hole->end(), roundUp(hole->address + size, granularity));
            hand(hole, {hole->address, end - hole->address}, to);
            return;
        }
        for (auto all = holes(); missing > 0 && !all.empty(); all.pop_back()) {
            missing -= std::min(missing, hand(all.back(), *all.back(), to));
        }
    }

    /// Moves up to `bytes`, from the ends of the largest holes.
    void handExcess(std::size_t bytes, std::size_t granularity, Arena& to) {
        for (auto all = holes(granularity); bytes >= granularity && !all.empty(); all.pop_back()) {
            Block* hole = all.back();
            const Address start = hole->size > bytes ? roundUp(hole->end() - bytes, granularity) : hole->address;
            if (start < hole->end()) {
                bytes -= hand(hole, {start, hole->end() - start}, to);
            }
        }
    }

    /// Moves every hole of at least `size`, and any that may merge with another arena's.
    void handLarge(std::size_t size, Arena& to) {
        for (Block* hole : holes()) {
            if (hole->size >= size || ExtentHeap::atEdge(*hole)) {
                hand(hole, *hole, to);
            }
        }
    }

    ExtentHeap& heap() noexcept { return heap_; }
    StitchCache& stitches() noexcept { return stitches_; }
    BlockTable& live() noexcept { return live_; }

    [[nodiscard]] std::size_t metadataBytes() const noexcept {
        return sizeof(Arena) + heap_.recordBytes() + live_.bytes() + stitches_.bytes();
    }

private:
    static constexpr std::size_t smallBytes = mebibyte / 4;
    static constexpr std::size_t pocketBytes = 2 * mebibyte;

    // A small block that must cut into a large hole leaves a pocket before itself, which the next small
    // ones fill. So they stay together, and do not each pin a page between two large blocks.
    [[gnu::always_inline]] Block* place(Block* hole, std::size_t size) {
        Block* block = size < smallBytes && hole->size >= pocketBytes
                           ? heap_.take(hole, Span{hole->address + pocketBytes - size, size})
                           : heap_.take(hole, size);
        block->key = block->address;
        return block;
    }

    BlockTable live_;
    ExtentHeap heap_;
    StitchCache stitches_{heap_};
};

} // namespace Mila::Dnn::Compute::Detail
