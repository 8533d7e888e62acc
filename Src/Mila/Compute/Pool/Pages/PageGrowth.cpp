#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/Pages/PageGrowth.hpp>

#include <ranges>

namespace Mila::Dnn::Compute::Detail {

/// Keeps a plan's free memory from other threads while the source is called, by using it.
class PageGrowth::Reservation {
public:
    explicit Reservation(Space& space) noexcept : space_(&space) {}
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;

    ~Reservation() {
        if (held_ != 0) {
            const Space::Guard guard(space_->lock);
            release();
        }
    }

    /// Each span lies in one of the runs. Needs the space's lock, as does `release`.
    void hold(std::span<const Span> spans, std::vector<Run> runs) MILA_UNCHECKED_LOCKS {
        std::ranges::sort(runs, {}, &Run::address);
        std::ranges::transform(spans, std::back_inserter(parts_), [](Span span) { return Run{span}; });
        std::ranges::sort(parts_, {}, &Run::address);
        ExtentHeap& heap = space_->arena().heap();
        heap.reserveRecords(2 * parts_.size());
        for (Run& part : parts_) {
            part.hole = heap.take(std::ranges::upper_bound(runs, part.address, {}, &Run::address)[-1].hole, part);
            ++held_;
        }
    }

    // A hole keeps the record of its last part, so from the top down no part's hole is lost.
    void release() noexcept MILA_UNCHECKED_LOCKS {
        for (; held_ != 0; --held_) {
            parts_[held_ - 1].hole = space_->arena().heap().give(parts_[held_ - 1].hole);
        }
    }

    /// After `release`: the hole around an address that was held, or else `otherwise`.
    [[nodiscard]] Block* holeAt(Address address, Block* otherwise) const noexcept {
        const auto above = std::ranges::upper_bound(parts_, address, {}, &Run::address);
        return above != parts_.begin() && address < above[-1].end() ? above[-1].hole : otherwise;
    }

private:
    Space* space_;
    std::vector<Run> parts_;
    std::size_t held_ = 0;
};

Block* PageGrowth::makeRoom(Space& space, const Need& need) {
    const Arena::Search& search = need.search;
    const std::size_t granularity = source_->shape().granularity;
    const std::size_t size = need.size();
    Reservation reservation(space);
    GrowthPlan plan;
    {
        const Space::Guard guard(space.lock);
        if (Block* block = space.arena().take(search)) {
            return block;
        }
        const bool mayStitch = need.mayStitch && !(space.keepsLayout() && space.arena().stitches().full());
        const bool stitching =
            stitches_ && (mayStitch || need.tight()) && search.size > granularity && search.size >= Tuning::smallBytes;
        const auto range = space.growsInto_.lock();
        const auto runs = space.arena().largestRuns(stitching ? granularity / 2 : size,
                                                    need.tight() ? unbounded : 2 * size, *search.filter);
        if (!runs.empty() && runs.back().size >= size) { // The search had given up before it.
            return space.arena().take({runs.back()}, search);
        }

        plan = GrowthPlan::of(pages_, runs, {{range ? range->top : 0, 0}, range.get()}, size,
                              !stitching     ? unbounded
                              : need.tight() ? 0
                                             : held() / Tuning::negligibleShare);
        if (plan.missing > quota_->room()) {
            return nullptr;
        }
        reservation.hold(plan.used, runs);
    }
    return carryOut(std::move(plan), reservation, space, need);
}

Block* PageGrowth::carryOut(GrowthPlan plan, Reservation& reservation, Space& space, const Need& need) {
    const std::size_t size = need.size();
    const std::size_t floor =
        need.tight() ? 0 : stepFor(space.bytes(), Tuning::growthShareForPages, Tuning::usualGrowthBytes);
    std::weak_ptr<Range> target = (Space::Guard(space.lock), space.growsInto_);
    Extent grown;
    Stitches made;
    ScopeExit rollback([&]() MILA_UNCHECKED_LOCKS {
        std::ranges::for_each(made, [this](const Stitch& stitch) MILA_UNCHECKED_LOCKS { pages_.unstitch(stitch); });
        pages_.release(grown);
    });
    if (plan.missing != 0) {
        const auto range = target.lock();
        std::size_t bytes = roundUp(std::max(plan.missing, floor), source_->shape().granularity);
        const bool sameRange = range && range->end() - range->top >= bytes;
        if (!sameRange && plan.holes.empty()) {
            bytes = std::max(bytes, size);
        } else if (!sameRange && plan.tail.size != 0) {
            plan.holes.push_back(plan.tail);
        }
        grown = pages_.grow(target, checkedGrowth(bytes), size, need.coarse);
        plan.tail = sameRange ? Span{plan.tail.address, plan.tail.size + grown.size} : grown;
    }
    if (plan.tail.size < size) {
        space.evictStitches(source_->addressRoom().value_or(unbounded) / Tuning::stitchShareOfAddresses, retired_);
        unmapRetired();
        made = pages_.stitch(StitchPlan(pages_, plan.holes, plan.tail).pieces(pages_, size));
    }

    const Space::Guard guard(space.lock);
    Arena& arena = space.arena();
    arena.heap().reserveRecords(ExtentHeap::recordsToMove);
    rollback.cancel();
    Block* top = nullptr;
    if (grown.size != 0) {
        arena.heap().growAt(grown.end());
        top = arena.receive(grown);
        space.growsInto_ = target;
        space.recount();
    }
    reservation.release();
    if (made.empty()) {
        return arena.take({{plan.tail, reservation.holeAt(plan.tail.address, top)}}, need.search);
    }
    Stitch& stitch = made.front();
    for (Stitch::Piece& piece : stitch.pieces) {
        piece.block = reservation.holeAt(piece.address, top);
    }
    arena.stitches().add(made);
    return arena.take({{}, &stitch}, need.search);
}

} // namespace Mila::Dnn::Compute::Detail
