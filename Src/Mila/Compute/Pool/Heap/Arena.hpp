#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Pool/Heap/PlaceMemory.hpp>
#include <Mila/Compute/Pool/Heap/StitchCache.hpp>

namespace Mila::Dnn::Compute::Detail {

/// A part of a free block.
struct Run : Span {
    Block* hole = nullptr;

    /// An order that does not depend on where the source has put its reservations, so that a dry run has the same.
    [[nodiscard]] std::pair<std::uint64_t, Address> position() const noexcept {
        return {hole->origin->number, address};
    }
    [[nodiscard]] bool tighterThan(const Run& other) const noexcept {
        return size != other.size ? size < other.size : position() < other.position();
    }
};

/// A heap with its stitches, and the rules for where a block goes in it. Not thread-safe; calls no driver.
/// A call that finds no host memory for its records throws, and loses nothing.
class Arena {
public:
    /// How hard a search tries.
    enum class Effort : std::uint8_t {
        quick, ///< Holes, and the stitch that is remembered.
        thorough, ///< Any stitch too.
        exhaustive ///< Every hole, and no room is asked for a pocket.
    };

    struct Search {
        std::size_t size = 0;
        std::uint64_t moment = 0; ///< Tells this moment of the workload from others.
        Effort effort = Effort::thorough;
        const SpanFilter* filter = &anySpan;

        /// How many holes it looks at, where `usual` is enough for all but an exhaustive one.
        [[nodiscard]] std::size_t holes(std::size_t usual) const noexcept {
            return effort == Effort::exhaustive ? unbounded : usual;
        }
    };

    /// Where a block can go. It holds until the arena changes.
    struct Fit {
        Run run;
        Stitch* stitch = nullptr;
        bool remembered = false;

        explicit operator bool() const noexcept { return run.hole != nullptr || stitch != nullptr; }
    };

    Arena() = default;
    Arena(const Arena&) = delete;
    Arena& operator=(const Arena&) = delete;
    ~Arena() = default;

    /// How much a request needs when no hole fits it.
    static std::size_t footprint(std::size_t size) noexcept {
        return size < Tuning::smallBytes ? Tuning::pocketBytes : size;
    }

    /// Serves the request from a hole, in a few steps. Null if that finds none.
    [[MILA_COMPUTE_INLINE]] Block* takeQuickly(std::size_t size) {
        Block* hole = heap_.find(size);
        return hole != nullptr ? place(hole, *hole, size) : nullptr;
    }

    /// In this order: the tightest hole, the remembered stitch, the tail, and the smallest stitch.
    [[nodiscard]] Fit find(const Search& search);

    /// The place at which a block had that address, if it is free.
    [[nodiscard]] Fit findAt(Address key, const Search& search);

    /// The tightest run of at least `size`, the tail last. Its hole is null if there is none.
    [[nodiscard]] Run findRun(std::size_t size, const SpanFilter& filter, std::size_t mostHoles);

    /// The run of at least `size` with the lowest address, of a bounded number. What is taken so gathers in one place.
    [[nodiscard]] Run findLowest(std::size_t size, const SpanFilter& filter);

    Block* take(const Fit& fit, const Search& search);

    /// Null if nothing fits.
    Block* take(const Search& search) {
        const Fit fit = find(search);
        return fit ? take(fit, search) : nullptr;
    }

    /// Narrows a block that was taken with `alignment` to spare, to `size` bytes that have it. If that throws, the
    /// block is free.
    Block* align(Block* block, std::size_t size, std::size_t alignment);

    [[MILA_COMPUTE_INLINE]] void give(Block* block) noexcept {
        if (block->stitch != nullptr) [[unlikely]] {
            stitches_.give(block);
        } else {
            heap_.give(block);
        }
    }

    /// The runs of at least `least` bytes, smallest first: the largest that make up `bytes`, and a bounded number more.
    [[nodiscard]] std::vector<Run> largestRuns(std::size_t least, std::size_t bytes, const SpanFilter& filter);

    /// Adds free memory, and returns the hole that it is part of.
    Block* receive(Extent extent) { return heap_.give(heap_.add(extent)); }

    /// Moves a run to another arena.
    Block* hand(const Run& run, Arena& to) {
        to.heap_.reserveRecords(ExtentHeap::recordsToMove);
        return to.receive(heap_.remove(run.hole, run));
    }

    /// Takes over all of another arena, used blocks and stitches too. The other must then be destroyed.
    void absorb(Arena& other) noexcept;

    /// Returns the memory of unused records.
    void shrinkRecords() noexcept;

    /// Throws `std::logic_error` if an invariant is broken. Returns the used bytes.
    std::size_t validate() { return stitches_.validate(), heap_.validate(); }

    ExtentHeap& heap() noexcept { return heap_; }
    StitchCache& stitches() noexcept { return stitches_; }

    [[nodiscard]] std::size_t metadataBytes() const noexcept {
        return sizeof(Arena) + heap_.recordBytes() + stitches_.bytes() + stitchChoices_.bytes();
    }

private:
    // A small block that must cut into a large hole leaves a pocket before itself, which the next small ones fill.
    [[MILA_COMPUTE_INLINE]] Block* place(Block* hole, Span run, std::size_t size) {
        Block* block = size < Tuning::smallBytes && run.size >= Tuning::pocketBytes
                           ? heap_.take(hole, Span{run.address + Tuning::pocketBytes - size, size})
                       : run.address == hole->address ? heap_.take(hole, size)
                                                      : heap_.take(hole, Span{run.address, size});
        block->key = block->address;
        return block;
    }

    [[nodiscard]] std::uint64_t stateOf(const Search& search) const noexcept;

    ExtentHeap heap_;
    StitchCache stitches_{heap_};
    PlaceMemory stitchChoices_; ///< By state. With it, a heap that has grown since needs no new stitch.
    std::size_t recordsAfterShrinking_ = 0; ///< In bytes.
};

} // namespace Mila::Dnn::Compute::Detail
