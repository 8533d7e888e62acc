#pragma once

#include <Mila/Compute/Pool/Timeline.hpp>
#include <Tool/Trace.hpp>

#include <deque>

namespace Mila::Tool {

/// A stream in a dry run, whose work ends when the trace says that it was seen to. Calls take the trace's tickets.
class RecordedTimeline final : public Dnn::Compute::Timeline {
public:
    using Kind = Trace::Note::Kind;

    explicit RecordedTimeline(Kind kind, Ticket first = 1, std::uint64_t graph = 0)
        : kind_(kind), first_(first), graph_(graph) {
        if (kind == Kind::hostStream) {
            advance();
        }
    }

    void replayCut(Ticket recorded) {
        if (recorded >= first_) {
            marks_.push_back(mark());
            cuts_.push_back(marks_.back().ticket);
        }
        if (marks_.size() > marksKept) {
            marks_.pop_front();
        }
    }

    void replayWait(RecordedTimeline& other, Ticket recorded) {
        const Ticket ticket = other.ownTicket(recorded);
        const auto kept = std::ranges::find(other.marks_, ticket, &Mark::ticket);
        noteWait(kept != other.marks_.end() ? *kept : other.markOf(ticket));
    }

    /// Unless the host waited for it, the pool learns of it only by asking.
    void replayEnd(Ticket recorded, bool awaited) {
        endedUpTo_ = std::max(endedUpTo_, ownTicket(recorded));
        if (awaited) {
            noteEnded(endedUpTo_);
        }
    }

    /// No more work comes, and all has ended.
    void end() noexcept {
        noteEnded(lastTicket);
        close();
        marks_.clear();
    }

    // A host that waits sees the work end, whatever the trace says.
    void finish() override { noteEnded(cut()); }
    void pause(std::chrono::microseconds /*time*/) override { finish(); }

    bool waitFor(const Dnn::Compute::Detail::Fence& fence) override {
        auto& other = static_cast<RecordedTimeline&>(*fence.timeline);
        return other.kind_ == Kind::queue && (noteWait(other.markOf(other.cut())), true);
    }

    [[nodiscard]] bool isAllWork() const noexcept override { return kind_ == Kind::allWork; }
    [[nodiscard]] std::uint64_t partition() const noexcept override { return graph_; }

private:
    static constexpr std::size_t marksKept = 64; // A wait for an older event teaches only of this stream's own work.

    [[nodiscard]] Ticket ownTicket(Ticket recorded) const noexcept {
        if (recorded == lastTicket) {
            return lastTicket;
        }
        return recorded < first_ || cuts_.empty() ? 0
                                                  : cuts_[std::min<std::size_t>(recorded - first_, cuts_.size() - 1)];
    }

    Progress query(Ticket ticket) override {
        advance(endedUpTo_);
        return reached(ticket)          ? Progress::reached
               : isAllWork()            ? Progress::unfenced
               : replays() && !closed() ? Progress::blocked
                                        : Progress::pending;
    }

    Kind kind_;
    Ticket first_;
    std::uint64_t graph_;
    Ticket endedUpTo_ = 0;
    std::vector<Ticket> cuts_; ///< Its own ticket for each of the trace's, from `first_` on.
    std::deque<Mark> marks_;
};

} // namespace Mila::Tool
