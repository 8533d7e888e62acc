#pragma once

#include <Mila/Compute/Pool/Pages/Growth.hpp>
#include <Mila/Compute/Pool/Pages/GrowthPlan.hpp>

namespace Mila::Dnn::Compute::Detail {

/// Memory in pages. A space grows at the end of its range, so that free neighbours merge. Where the source can map a
/// page twice, holes are stitched first.
class PageGrowth final : public Growth {
public:
    PageGrowth(PageSource& source, Quota& quota, const std::string& name)
        : Growth(source, quota, name), stitches_(source.shape().layout == PageSource::Layout::stitchedRange) {}

    [[nodiscard]] bool stitches() const noexcept override { return stitches_; }
    [[nodiscard]] bool canExtend() const noexcept override { return true; }

private:
    class Reservation;

    Block* makeRoom(Space& space, const Need& need) override MILA_REQUIRES(mutex_);
    Block* carryOut(GrowthPlan plan, Reservation& reservation, Space& space, const Need& need) MILA_REQUIRES(mutex_);

    bool stitches_;
};

} // namespace Mila::Dnn::Compute::Detail
