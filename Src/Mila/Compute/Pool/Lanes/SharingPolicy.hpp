#pragma once

#include <Mila/Compute/Pool/Tuning.hpp>

#include <algorithm>
#include <bit>
#include <utility>

namespace Mila::Dnn::Compute::Detail {

/// Decides how the lanes of a partition share. Its answers are a function of the calls that it is told of: it reads no
/// clock, takes no lock and moves nothing.
///
/// A lane on its own keeps all its memory. Once one lane has had use for another's, large blocks are loans from the
/// commons. That saves memory and costs time, so each kind of cost has a budget, which allocations fill. When one runs
/// out, the pool spends memory instead.
class SharingPolicy {
public:
    struct Loan {
        const void* lane = nullptr;
        const void* thread = nullptr;
        std::size_t peakForEachLane = 0; ///< The live peak, divided by the open lanes.
        bool followsAnother = false; ///< It got memory that is busy on a timeline which it follows.
    };

    [[nodiscard]] bool shares() const noexcept { return keptSize_ != unbounded; }

    /// Larger blocks are loans.
    [[nodiscard]] std::size_t keptSize() const noexcept { return keptSize_; }

    /// If loans also came from their lanes' own holes, the layout of the commons would depend on theirs, and not
    /// repeat. Where lanes overlap freely it does not anyway.
    [[nodiscard]] std::size_t largestInOwnHoles() const noexcept { return overlapsFreely() ? unbounded : keptSize_; }

    /// The smallest hole that is worth taking from a lane, when the commons holds so much. Taking the small ones that
    /// lanes keep would change the layout each time, so that it never repeated.
    [[nodiscard]] std::size_t leastRecalled(std::size_t held) const noexcept {
        const std::size_t ofUseToItsLane = overlap() ? Tuning::keptBlocksInRecalledHole * keptSize_ : 0;
        return std::max(Tuning::leastRecalledBytes,
                        shares() ? std::max(ofUseToItsLane, held / Tuning::recalledShare) : 0);
    }

    /// How much a lane with `laneBytes` takes from the commons, to keep, for a block of `size`.
    [[nodiscard]] std::size_t pieceFor(std::size_t size, std::size_t laneBytes) const noexcept {
        const std::size_t most = shares() && overlap()
                                     ? std::max(Tuning::pocketBytes, Tuning::keptBlocksInPiece * keptSize_)
                                     : Tuning::pocketBytes;
        return std::max(size, std::clamp(std::bit_floor(laneBytes), Tuning::leastPieceBytes, most));
    }

    /// Whether to stitch rather than grow, for a block of `size`. Lanes that overlap may never repeat a layout, and so
    /// never stop stitching. So they have a budget, unless their order keeps the pool tight.
    [[nodiscard]] bool prefersStitching(std::size_t size, std::size_t held, std::size_t peakLive) const noexcept {
        return !shares() ||
               (!atLimit() && (!paysForStitches(held, peakLive) || stitchBudget_ >= stitchCost(size, held)));
    }

    /// Whether loans go where they went at the same moment before.
    [[nodiscard]] bool repeatsPlaces() const noexcept { return orderedFor_ != 0 || stitchedWhileTight_; }

    /// Whether lanes have lately been at work at the same time, in no order that the pool knows.
    [[nodiscard]] bool overlapsFreely() const noexcept { return overlap() && orderedFor_ == 0; }

    [[nodiscard]] bool takeIdleTurns() const noexcept { return !overlap() && orderedFor_ == 0; }
    [[nodiscard]] bool atLimit() const noexcept { return atLimitFor_ != 0; }

    /// Whether a stitch comes before a wait on the device. It does until stitching proves to have no end.
    [[nodiscard]] bool mayStitchAtLimit() const noexcept { return stitchesAtLimit_ < Tuning::stitchesBeforeWaiting; }

    void noteStitch(std::size_t size, std::size_t held, std::size_t peakLive) noexcept {
        stitchedAtSamePeak_ = stitchedAtSamePeak_ || std::exchange(peakAtStitch_, peakLive) == peakLive;
        stitchedBytes_ += shares() ? size : 0;
        stitchedWhileTight_ = stitchedAtSamePeak_ && !paysForStitches(held, peakLive);
        stitchesAtLimit_ = atLimit() ? stitchesAtLimit_ + 1 : 0;

        if (const std::int64_t cost = stitchCost(size, held); paysForStitches(held, peakLive)) {
            stitchBudget_ = std::max<std::int64_t>(std::min(stitchBudget_, Tuning::mostSavedStitches * cost) - cost, 0);
        }
    }

    void noteAllocations(std::size_t count) noexcept {
        const auto earned = static_cast<std::int64_t>(count);
        loanBudget_ = std::min(loanBudget_ + earned, Tuning::loanBudget);
        stitchBudget_ = std::min(stitchBudget_ + earned, Tuning::stitchBudget);
        orderedFor_ = std::max<std::int64_t>(orderedFor_ - earned, 0);
        atLimitFor_ = std::max<std::int64_t>(atLimitFor_ - earned, 0);
    }

    void noteLoan(const Loan& loan) noexcept {
        lastThread_ = loan.thread;
        loansInRow_ = std::exchange(lastLane_, loan.lane) == loan.lane ? loansInRow_ + 1 : 0;
        ++loans_;
        orderedFor_ = loan.followsAnother ? Tuning::allocationsInOrder : orderedFor_;

        if (loansInRow_ >= Tuning::loansOfLoneLane && !atLimit()) {
            keptSize_ = unbounded;
        } else if (loanBudget_ -= threadsOverlap_ ? Tuning::contendedLoanCost : Tuning::loanCost; loanBudget_ <= 0) {
            threadsOverlap_ = interleaved_ * Tuning::interleavedShare > loans_ ||
                              (threadsOverlap_ && loans_ < Tuning::loansToJudgeThreads);
            const std::size_t most = std::clamp(loan.peakForEachLane / Tuning::keptShareOfLane,
                                                Tuning::keptSizeAlwaysAllowed, Tuning::mostKeptSize);
            keptSize_ = overlapsFreely() && !atLimit() && 2 * keptSize_ <= most ? 2 * keptSize_ : keptSize_;
            loanBudget_ = Tuning::loanBudget;
            if (loans_ >= Tuning::loansToJudgeThreads) {
                loans_ = interleaved_ = 0;
            }
        }
    }

    void noteReturn(const void* thread) noexcept { interleaved_ += lastThread_ != thread ? 1 : 0; }

    /// `anyBusy`: another lane was at work, and the asking one does not follow it.
    void notePolls(bool anyBusy) noexcept {
        overlap_ = anyBusy ? Tuning::idleRoundsToForget : std::max(overlap_ - 1, 0);
    }

    /// One lane has had use for another's memory.
    void noteRecall() noexcept {
        keptSize_ = shares() && overlap() ? keptSize_ : Tuning::smallBytes;
        loansInRow_ = 0;
    }

    void noteLimit() noexcept {
        keptSize_ = Tuning::smallBytes;
        atLimitFor_ = Tuning::allocationsAtLimit;
    }

private:
    [[nodiscard]] bool overlap() const noexcept { return overlap_ != 0 || threadsOverlap_; }

    [[nodiscard]] bool paysForStitches(std::size_t held, std::size_t peakLive) const noexcept {
        const bool loose = held > peakLive + peakLive / Tuning::looseShare;
        return overlap() &&
               (loose || (orderedFor_ == 0 && stitchedBytes_ > Tuning::freeStitchesPerLiveByte * peakLive));
    }

    static std::int64_t stitchCost(std::size_t size, std::size_t held) noexcept {
        return size > held / Tuning::weightyShare ? Tuning::cheapestStitch : Tuning::dearestStitch;
    }

    std::size_t keptSize_ = unbounded;
    std::int64_t loanBudget_ = Tuning::loanBudget;
    std::int64_t stitchBudget_ = Tuning::stitchBudget;
    std::size_t stitchedBytes_ = 0;
    std::size_t stitchesAtLimit_ = 0;
    bool stitchedWhileTight_ = false; ///< The last stitch came at a steady peak, and cost nothing from the budget.
    std::size_t peakAtStitch_ = 0; ///< The live peak at the last stitch.
    bool stitchedAtSamePeak_ = false; ///< So it is not only the growth of the workload that asks for stitches.

    std::int64_t orderedFor_ = 0; ///< This and the next count allocations down.
    std::int64_t atLimitFor_ = 0;
    int overlap_ = 0; ///< Lanes have been at work at the same time. So many more idle rounds forget that.

    bool threadsOverlap_ = false; ///< Their streams may be idle all the same.

    const void* lastLane_ = nullptr; ///< Of the last loan.
    const void* lastThread_ = nullptr;
    std::size_t loansInRow_ = 0;
    std::size_t loans_ = 0; ///< This and the next count from when the threads were last judged.
    std::size_t interleaved_ = 0; ///< Loans that came back while another thread was borrowing.
};

} // namespace Mila::Dnn::Compute::Detail
