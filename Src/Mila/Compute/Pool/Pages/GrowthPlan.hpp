#pragma once

#include <Mila/Compute/Pool/Heap/Arena.hpp>
#include <Mila/Compute/Pool/Pages/StitchPlan.hpp>

namespace Mila::Dnn::Compute::Detail {

/// How to make room for a block that nothing in a heap fits: which free memory goes into it, and how much is missing.
struct GrowthPlan {
    /// Decides, and changes nothing. `runs` come smallest first, and the heap grows at `top`. A stitch is planned only
    /// if it saves `leastSaving` against growing the tail.
    static GrowthPlan of(const PageTable& pages, std::span<const Run> runs, Extent top, std::size_t size,
                         std::size_t leastSaving) {
        GrowthPlan plan{.tail = {top.address, 0}};
        for (const Run& run : runs) {
            if (run.end() == top.address && run.hole->origin == top.origin) {
                plan.tail = run;
            } else if (leastSaving != unbounded) {
                plan.holes.push_back(run);
            }
        }
        const StitchPlan stitch(pages, plan.holes, plan.tail);
        if (stitch.bytes() <= plan.tail.size ||
            (stitch.bytes() < size && stitch.bytes() - plan.tail.size < leastSaving)) {
            plan.holes.clear();
            plan.used.assign(plan.tail.size != 0 ? 1 : 0, plan.tail);
            plan.missing = beyond(size, plan.tail.size);
        } else {
            plan.used = stitch.pieces(pages, std::min(size, stitch.bytes()));
            plan.missing = beyond(size, stitch.bytes());
            if (plan.missing != 0 && plan.tail.size != 0) { // Once it has grown, any part of the tail may be wanted.
                std::erase_if(plan.used, [&plan](Span part) { return plan.tail.contains(part); });
                plan.used.push_back(plan.tail);
            }
        }
        return plan;
    }

    std::vector<Span> holes{}; ///< Those that a stitch may draw on. Empty if the tail alone grows.
    Span tail;
    std::vector<Span> used{}; ///< All the free memory that the block can come to lie in.
    std::size_t missing = 0;
};

} // namespace Mila::Dnn::Compute::Detail
