#pragma once

#include <Mila/Compute/Pool/Heap/Block.hpp>
#include <Mila/Compute/Pool/Timeline.hpp>

#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// For each span of free memory that queued work may still touch, the fences after that work. Not thread-safe.
///
/// The spans are in one sorted array, which a search walks several times as fast as a tree. Only work in flight has
/// any.
class BusySpans {
public:
    /// A fence whose timeline someone else keeps alive.
    struct Work {
        Timeline* timeline = nullptr;
        Timeline::Ticket ticket = 0;

        [[nodiscard]] bool reached() const noexcept { return timeline == nullptr || timeline->reached(ticket); }
        [[nodiscard]] Fence fence() const {
            return {timeline != nullptr ? timeline->shared_from_this() : nullptr, ticket};
        }
        bool operator==(const Work&) const = default;
    };

    /// That of a block's own timeline, and of one other.
    using WorkPair = std::array<Work, 2>;

    struct alignas(64) Entry {
        Address start = 0;
        Address end = 0;
        WorkPair work;
        std::uint64_t age = 0; ///< Counts up from 1, as spans are marked.
    };

    /// The memory that one timeline may use at once.
    class Filter final : public SpanFilter {
    public:
        /// Without a timeline, only what no work touches. Spans up to `awaitedAge` count too, for one that will wait.
        Filter(const BusySpans& spans, const Timeline* timeline, std::uint64_t awaitedAge = 0) noexcept
            : spans_(&spans), timeline_(timeline), awaitedAge_(awaitedAge) {}

        [[nodiscard]] Span firstRun(Span span) const noexcept override { return fittingRun(span, 1, false); }
        [[nodiscard]] Span tightestRun(Span span, std::size_t size) const noexcept override {
            return fittingRun(span, size, true);
        }

        [[nodiscard]] bool passes(const Work& work) const noexcept {
            return work.timeline == nullptr ||
                   (timeline_ != nullptr ? timeline_->follows(*work.timeline, work.ticket) : work.reached());
        }

        [[nodiscard]] bool passes(const Entry& entry) const noexcept {
            return entry.age <= awaitedAge_ || (passes(entry.work[0]) && passes(entry.work[1]));
        }

        [[nodiscard]] const Timeline* timeline() const noexcept { return timeline_; }

    private:
        [[nodiscard]] Span fittingRun(Span span, std::size_t size, bool tightest) const noexcept;

        const BusySpans* spans_;
        const Timeline* timeline_;
        std::uint64_t awaitedAge_;
    };

    /// The work must follow any that the span has. If it throws, nothing has changed.
    void mark(Span span, const WorkPair& work);

    /// Shows the span's entries to `visit`, and forgets their work. If the host has no memory for that it stays, which
    /// is safe.
    template <class Visitor> void unmark(Span span, Visitor visit) noexcept {
        const auto overlapping = within(span);
        std::ranges::for_each(overlapping, visit);
        if (!overlapping.empty()) {
            unmark(span, static_cast<std::size_t>(overlapping.data() - entries_.data()));
        }
    }

    /// Of the spans that only this timeline's work touches, the smallest of at least `size`, or else the largest.
    [[nodiscard]] Span bestOwnSpan(const Timeline& timeline, std::size_t size) const noexcept;

    /// The entries that overlap the span.
    [[nodiscard]] std::span<const Entry> within(Span span) const noexcept;
    [[nodiscard]] std::span<const Entry> all() const noexcept { return entries_; }

    /// The last fence of at most `most` timelines that the filter does not pass. Those that were given longest ago come
    /// first, so
    /// that a few which never end hide no others, and of those the oldest.
    std::vector<Fence> toAsk(const Filter& filter, std::size_t most);

    /// Forgets the work that has ended, and the timelines that have none left.
    void dropReached() noexcept;

    /// Whether it has doubled since then, and is large enough for that to matter.
    [[nodiscard]] bool wantsPolling() const noexcept {
        return entries_.size() > 2 * entriesAfterDropping_ + Tuning::busySpansWithoutPolling;
    }

    /// Whether another timeline's work has been marked since this one last called `toAsk`.
    [[nodiscard]] bool hasNewsFor(const Timeline* timeline) const noexcept {
        return markedBySeveral_ || (markedBy_ != nullptr && markedBy_ != timeline);
    }

    void shrink() noexcept;
    void validate() const;

private:
    struct Kept {
        std::shared_ptr<Timeline> timeline;
        bool needed = false;
        std::uint64_t lastAsked = 0; ///< The round in which `toAsk` last gave it.
    };

    [[nodiscard]] std::size_t firstEndingAfter(Address address) const noexcept;
    std::vector<Kept>::iterator placeOf(const Timeline* timeline) noexcept;
    void unmark(Span span, std::size_t index) noexcept;
    std::size_t cutOut(Span span, std::size_t index) noexcept;

    std::vector<Entry> entries_; ///< By address. They do not overlap.
    std::vector<Kept> timelines_; ///< All that the entries name, by address.
    std::size_t entriesAfterDropping_ = 0;
    std::uint64_t marks_ = 0;
    std::uint64_t rounds_ = 0;
    const Timeline* markedBy_ = nullptr;
    bool markedBySeveral_ = false;
};

} // namespace Mila::Dnn::Compute::Detail
