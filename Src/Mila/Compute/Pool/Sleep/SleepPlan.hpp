#pragma once

#include <Mila/Compute/Pool/Address.hpp>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// Which of a pool's bytes must outlast a sleep, and how they cross the link.
struct SleepPlan {
    /// Decides, and changes nothing. `runs` are the pages, in order of address. Holes come in any order, and may
    /// overlap.
    static SleepPlan of(std::span<const Span> runs, std::vector<Span> holes, std::size_t leastSkipped) {
        SleepPlan plan;
        std::ranges::sort(holes, {}, &Span::address);
        auto hole = holes.begin();
        for (const Span run : runs) {
            Address at = run.address;
            auto keepUpTo = [&, first = true](Address end) mutable {
                if (end <= at) {
                    return;
                }
                plan.used.push_back({at, end - at});
                plan.usedBytes += end - at;
                if (!std::exchange(first, false) && at - plan.carried.back().end() < leastSkipped) {
                    plan.carried.back().size = end - plan.carried.back().address;
                } else {
                    plan.carried.push_back(plan.used.back());
                }
            };
            for (; hole != holes.end() && hole->address < run.end(); ++hole) {
                keepUpTo(hole->address);
                at = std::max(at, hole->end());
            }
            keepUpTo(run.end());
        }
        return plan;
    }

    std::vector<Span> used; ///< The pages less the holes.
    std::vector<Span> carried; ///< The same, joined over the holes that are too small to skip.
    std::size_t usedBytes = 0;
};

} // namespace Mila::Dnn::Compute::Detail
