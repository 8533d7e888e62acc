#pragma once

#include <Mila/Compute/Pool/Block.hpp>
#include <Mila/Compute/Pool/Timeline.hpp>

#include <algorithm>
#include <deque>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// Freed blocks that wait for work on other timelines to end. Not thread-safe.
class DeferredFrees {
public:
    /// Makes the block wait for the ticket, unless that is known to be reached.
    void await(Block* block, Timeline& timeline, Timeline::Ticket ticket) {
        if (timeline.reached(ticket)) {
            return;
        }
        auto queue = std::ranges::find(queues_, &timeline, [](const Queue& q) { return q.timeline.get(); });
        if (queue == queues_.end()) {
            queue = queues_.insert(queue, Queue{timeline.shared_from_this(), {}});
        }
        queue->entries.push_back({block, std::max(ticket, queue->entries.empty() ? 0 : queue->entries.back().ticket)});
        if (block->fences++ == 0) {
            bytes_ += block->requested;
            ++blocks_;
        }
    }

    /// Passes each block that waits for nothing any more to `release`.
    template <class Release> void drain(Release release) {
        for (auto& [timeline, entries] : queues_) {
            for (; !entries.empty() && timeline->reached(entries.front().ticket); entries.pop_front()) {
                if (Block* block = entries.front().block; --block->fences == 0) {
                    bytes_ -= block->requested;
                    --blocks_;
                    release(block);
                }
            }
        }
        if (queues_.size() > queuesKept) {
            std::erase_if(queues_, [](const Queue& queue) { return queue.entries.empty(); });
        }
    }

    /// The last fence of each timeline that a block waits for.
    [[nodiscard]] std::vector<Fence> fences() const {
        std::vector<Fence> last;
        for (const auto& [timeline, entries] : queues_) {
            if (!entries.empty()) {
                last.push_back({timeline, entries.back().ticket});
            }
        }
        return last;
    }

    /// Clears the blocks' own tickets, when their lane changes timelines.
    void forgetTickets() noexcept {
        for (const Queue& queue : queues_) {
            std::ranges::for_each(queue.entries, [](const Entry& entry) { entry.block->freedAt = 0; });
        }
    }

    [[nodiscard]] bool empty() const noexcept { return blocks_ == 0; }
    [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

private:
    static constexpr std::size_t queuesKept = 4;

    struct Entry {
        Block* block;
        Timeline::Ticket ticket;
    };
    struct Queue {
        std::shared_ptr<Timeline> timeline;
        std::deque<Entry> entries; ///< Tickets never fall.
    };

    std::size_t blocks_ = 0;
    std::size_t bytes_ = 0;
    std::vector<Queue> queues_;
};

} // namespace Mila::Dnn::Compute::Detail
