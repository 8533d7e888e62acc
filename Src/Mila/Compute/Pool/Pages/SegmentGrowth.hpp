#pragma once

#include <Mila/Compute/Pool/Pages/Growth.hpp>

namespace Mila::Dnn::Compute::Detail {

/// Memory in segments that never merge, as pinned and managed memory is.
class SegmentGrowth final : public Growth {
public:
    SegmentGrowth(PageSource& source, Quota& quota, const std::string& name) : Growth(source, quota, name) {}

    [[nodiscard]] bool releasesFirst(const Need& need) const noexcept override {
        return need.bloated && mayRelease(need);
    }

private:
    [[nodiscard]] bool mayRelease(const Need& need) const noexcept {
        return need.mayWait || !source_->shape().releaseWaits;
    }

    // A call that may not wait cannot release the segments that it has outgrown. Doubling keeps their sum in
    // proportion.
    [[nodiscard]] std::size_t segmentFor(const Need& need, std::size_t heapBytes) const noexcept {
        const std::size_t size = Arena::footprint(need.search.size);
        const bool doubles = need.bloated && !mayRelease(need) && std::bit_ceil(size) <= source_->shape().capacity;
        if (doubles || heapBytes < Tuning::leastPackedHeapBytes ||
            source_->shape().granularity >= Tuning::pocketBytes) {
            const std::size_t step = stepFor(heapBytes, Tuning::growthShareForSegments, Tuning::usualGrowthBytes);
            return roundUp(std::max(doubles ? std::bit_ceil(size) : size, step), Tuning::pocketBytes);
        }
        const std::size_t step = std::max(Tuning::pocketBytes, heapBytes / Tuning::growthShareForFineSegments);
        return need.search.size >= std::max(Tuning::smallBytes, step / Tuning::leastBlocksInSegment) ? size : step;
    }

    Block* makeRoom(Space& space, const Need& need) override MILA_REQUIRES(mutex_) {
        if (const Space::Guard guard(space.lock); Block* block = space.arena().take(need.search)) {
            return block;
        }
        const std::size_t bytes = checkedGrowth(need.tight() ? need.search.size : segmentFor(need, space.bytes()));
        Block* segment = addInUse(space, pages_.addSegment(bytes));
        const Space::Guard guard(space.lock);
        Block* hole = space.arena().heap().give(segment);
        return space.arena().take({{*hole, hole}}, need.search);
    }
};

/// A segment for each block, at its exact size, so that sanitizers see its bounds.
class ExactGrowth final : public Growth {
public:
    ExactGrowth(PageSource& source, Quota& quota, const std::string& name) : Growth(source, quota, name) {}

    [[nodiscard]] bool reusesMemory() const noexcept override { return false; }
    [[nodiscard]] bool releasesFirst(const Need& /*need*/) const noexcept override { return true; }

private:
    Block* makeRoom(Space& space, const Need& need) override MILA_REQUIRES(mutex_) {
        return addInUse(space, pages_.addSegment(checkedGrowth(need.search.size)));
    }
};

} // namespace Mila::Dnn::Compute::Detail
