#pragma once

#include <Mila/Compute/Pool/Heap/Block.hpp>
#include <Mila/Compute/Pool/Timeline.hpp>
#include <Mila/Compute/Pool/Tuning.hpp>

#include <algorithm>
#include <cassert>
#include <list>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// The freed bytes of a pool that wait for all work. A device may be unable to say that this has ended, except by
/// waiting for it.
struct Backlog {
    const Timeline* everything = nullptr;
    alignas(64) std::atomic<std::size_t> bytes{0};
};

/// Freed blocks that wait for work on other timelines. Not thread-safe.
class DeferredFrees {
public:
    explicit DeferredFrees(Backlog& backlog) : backlog_(&backlog) {}

    /// Makes the block wait for the ticket, unless that is known to be reached. If it throws, it does not.
    void await(Block* block, Timeline& timeline, Timeline::Ticket ticket) {
        if (timeline.reached(ticket)) {
            return;
        }
        auto queue = queueOf(timeline);
        if (queue == queues_.end()) {
            queue = queues_.insert(queue, Queue{{timeline.shared_from_this(), 0}, {}});
        }
        if (spare_.empty()) {
            spare_.emplace_back();
        }
        queue->entries.splice(queue->entries.end(), spare_, spare_.begin());
        queue->entries.back() = {block, ticket};
        queue->last.ticket = std::max(queue->last.ticket, ticket);
        ++block->fences;
        ++waits_;
        bytes_ += block->requested;
        if (&timeline == backlog_->everything) {
            backlog_->bytes += block->requested;
        }
    }

    /// Passes each block that waits for nothing any more to `release`. A wait also ends if `follower` follows it, and
    /// the block then waits for what that has queued.
    template <class Release> void drain(const Timeline* follower, Release release) {
        for (auto& [last, entries] : queues_) {
            while (!entries.empty()) {
                const auto [block, ticket] = entries.front();
                if (!last.timeline->reached(ticket)) {
                    if (follower == nullptr || follower == last.timeline.get() ||
                        !follower->follows(*last.timeline, ticket)) {
                        break;
                    }
                    block->freedAt = follower->now();
                }
                pop(*last.timeline, entries);
                if (--block->fences == 0) {
                    release(block);
                }
            }
        }
        if (queues_.size() > Tuning::deferredQueuesKept) {
            queues_.remove_if([](const Queue& queue) { return queue.entries.empty(); });
        }
    }

    /// The last fence of each timeline that a block waits for, or with `first` the first.
    [[nodiscard]] std::vector<Fence> fences(bool first = false) const {
        std::vector<Fence> found;
        for (const auto& [last, entries] : queues_) {
            if (!entries.empty()) {
                found.push_back({last.timeline, first ? entries.front().ticket : last.ticket});
            }
        }
        return found;
    }

    template <class Visitor> void forEach(Visitor visit) const {
        for (const Queue& queue : queues_) {
            std::ranges::for_each(queue.entries, visit, &Entry::block);
        }
    }

    /// Takes over all of another's waits.
    void absorb(DeferredFrees& other) noexcept {
        other.shrink();
        while (!other.queues_.empty()) {
            Queue& theirs = other.queues_.front();
            if (const auto ours = queueOf(*theirs.last.timeline); ours != queues_.end()) {
                ours->entries.splice(ours->entries.end(), theirs.entries);
                ours->last.ticket = std::max(ours->last.ticket, theirs.last.ticket);
                other.queues_.pop_front();
            } else {
                queues_.splice(queues_.end(), other.queues_, other.queues_.begin());
            }
        }
        waits_ += std::exchange(other.waits_, 0);
        bytes_ += std::exchange(other.bytes_, 0);
    }

    void clear() noexcept {
        for (auto& [last, entries] : queues_) {
            while (!entries.empty()) {
                pop(*last.timeline, entries);
            }
        }
        shrink();
    }

    void shrink() noexcept {
        spare_.clear();
        queues_.remove_if([](const Queue& queue) { return queue.entries.empty(); });
    }

    [[nodiscard]] bool empty() const noexcept { return waits_ == 0; }

    /// A block counts once for each wait.
    [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

private:
    struct Entry {
        Block* block = nullptr;
        Timeline::Ticket ticket = 0;
    };
    struct Queue {
        Fence last;
        std::list<Entry> entries; ///< Oldest first.
    };

    std::list<Queue>::iterator queueOf(const Timeline& timeline) noexcept {
        return std::ranges::find(queues_, &timeline, [](const Queue& queue) { return queue.last.timeline.get(); });
    }

    void pop(const Timeline& timeline, std::list<Entry>& entries) noexcept {
        const std::size_t bytes = entries.front().block->requested;
        assert(waits_ > 0 && bytes_ >= bytes);
        --waits_;
        bytes_ -= bytes;
        if (&timeline == backlog_->everything) {
            backlog_->bytes -= bytes;
        }
        spare_.splice(spare_.begin(), entries, entries.begin());
    }

    std::size_t waits_ = 0;
    std::size_t bytes_ = 0;
    Backlog* backlog_;
    std::list<Queue> queues_;
    std::list<Entry> spare_;
};

} // namespace Mila::Dnn::Compute::Detail
