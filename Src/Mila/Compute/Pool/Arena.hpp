#pragma once

#include <Mila/Compute/Pool/BlockTable.hpp>
#include <Mila/Compute/Pool/ExtentHeap.hpp>
#include <Mila/Compute/Pool/StitchCache.hpp>

namespace Mila::Dnn::Compute::Detail {

/// The memory of one lane, and where each block goes in it. Not thread-safe; calls no driver.
class Arena {
public:
    Arena() = default;
    Arena(const Arena&) = delete;
    Arena& operator=(const Arena&) = delete;
    ~Arena() = default;

    /// How much a request needs when no hole fits it.
    static std::size_t footprint(std::size_t size) noexcept { return size < smallBytes ? pocketBytes : size; }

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
        return size < smallBytes ? nullptr : stitches_.takeAny(state, size);
    }

    /// Serves the request from any free block that fits, for when the arena cannot grow.
    Block* takeTightly(std::size_t size) {
        Block* hole = heap_.findThoroughly(size);
        return hole != nullptr ? place(hole, size) : nullptr;
    }

    /// Narrows a block that was taken with `alignment` to spare, to `size` bytes that have it.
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

    /// Takes part of a free block out of the arena.
    Extent surrender(Block* hole, Span span) { return heap_.remove(heap_.take(hole, span)); }

    /// Takes out one hole's worth of `size`, or else the largest holes up to `missing`.
    std::vector<Extent> surrenderFor(std::size_t size, std::size_t missing, std::size_t granularity) {
        if (Block* hole = heap_.findThoroughly(size)) {
            const Address end = std::min(hole->end(), roundUp(hole->address + size, granularity));
            return {surrender(hole, {hole->address, end - hole->address})};
        }
        std::vector<Extent> taken;
        for (auto all = holes(); missing > 0 && !all.empty(); all.pop_back()) {
            missing -= std::min(missing, taken.emplace_back(surrender(all.back(), *all.back())).size);
        }
        return taken;
    }

    /// Takes out up to `bytes`, from the ends of the largest holes.
    std::vector<Extent> surrenderExcess(std::size_t bytes, std::size_t granularity) {
        std::vector<Extent> taken;
        for (auto all = holes(granularity); bytes >= granularity && !all.empty(); all.pop_back()) {
            Block* hole = all.back();
            const Address start = hole->size > bytes ? roundUp(hole->end() - bytes, granularity) : hole->address;
            bytes -= taken.emplace_back(surrender(hole, {start, hole->end() - start})).size;
        }
        return taken;
    }

    /// Takes out every hole of at least `size`, and any that may merge with another arena's.
    std::vector<Extent> surrenderAll(std::size_t size = 0) {
        std::vector<Extent> taken;
        for (Block* hole : holes()) {
            if (hole->size >= size || ExtentHeap::atEdge(*hole)) {
                taken.push_back(surrender(hole, *hole));
            }
        }
        return taken;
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
