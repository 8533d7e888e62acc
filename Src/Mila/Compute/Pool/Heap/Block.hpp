#pragma once

#include <Mila/Compute/Pool/Address.hpp>

#include <memory>

namespace Mila::Dnn::Compute {
class Timeline;
}

namespace Mila::Dnn::Compute::Detail {

/// A reservation of the source, as a heap knows it.
struct Origin {
    std::uint64_t number = 0; ///< In the order in which they were made.
};

/// A span and the reservation that it lies in. Spans of two reservations never merge.
struct Extent : Span {
    const Origin* origin = nullptr;
};

struct Slab;
struct Stitch;

/// The record of one span of a heap. What its neighbours need of it is in its first cache line.
struct alignas(64) Block : Extent {
    Block* before = nullptr; ///< Neighbours by address. An edge block, of size 0, stands at each end.
    Block* after = nullptr;
    Block* next = nullptr; ///< In the bin, the table's bucket or the spare list.
    Block** link = nullptr; ///< What points at it in the bin.
    std::uint16_t bin = 0;
    bool free = false;
    bool usedElsewhere : 1 = false; ///< Its lane has a list of other timelines that use it.
    bool onLoan : 1 = false; ///< It is live in a lane, and lies in the heap of the commons.
    bool extensible : 1 = false; ///< It is an `Extensible`, and counts as on loan from the `Extensibles`.
    std::uint32_t fences = 0; ///< How many must pass before a deferred free takes effect.

    Address key = 0; ///< The address that the user holds.
    std::size_t requested = 0;
    Stitch* stitch = nullptr; ///< Set on the first piece of a stitched allocation.
    std::uint64_t freedAt = 0; ///< Its own timeline's ticket at the last free that may concern it.
    std::uint64_t formerLane = 0; ///< For a block that has outlived its lane: which that was.
    Slab* slab = nullptr; ///< Only while it is divided into tiny blocks.
    std::shared_ptr<Timeline> freedOn; ///< Only while its lane has it parked.
};

static_assert(sizeof(Block) == 128);

/// Which free memory a request may use.
class SpanFilter {
public:
    /// The first run in `span` that it may use, as long as that goes. Its size is 0 if there is none.
    [[nodiscard]] virtual Span firstRun(Span span) const noexcept { return span; }

    /// The smallest such run of at least `size`.
    [[nodiscard]] virtual Span tightestRun(Span span, std::size_t size) const noexcept {
        return span.size >= size ? span : Span();
    }

    [[nodiscard]] bool allows(Span span) const noexcept { return firstRun(span).size == span.size; }

    template <class Visitor> void forEachRun(Span span, Visitor visit) const {
        while (span.size != 0) {
            const Span run = firstRun(span);
            if (run.size == 0) {
                return;
            }
            visit(run);
            span = {run.end(), span.end() - run.end()};
        }
    }
};

inline constexpr SpanFilter anySpan;

} // namespace Mila::Dnn::Compute::Detail
