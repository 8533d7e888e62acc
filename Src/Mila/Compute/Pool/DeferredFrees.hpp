#pragma once

#include <Mila/Compute/Pool/Block.hpp>
#include <Mila/Compute/Pool/Counter.hpp>
#include <Mila/Compute/Pool/Timeline.hpp>

#include <algorithm>
#include <deque>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// Freed blocks that wait for work on other timelines to end. Not thread-safe.
class DeferredFrees {
public:
    explicit DeferredFrees(const Timeline& everything) noexcept : everything_(&everything) {}

    /// Makes the block wait for the ticket, unless that is known to be reached. If it throws, it does not.
    void await(Block* block, Timeline& timeline, Timeline::Ticket ticket) {
        if (timeline.reached(ticket)) {
            return;
        }
        auto queue = std::ranges::find(queues_, &timeline, [](const Queue& q) { return q.timeline.get(); });
        if (queue == queues_.end()) {
            queue = queues_.insert(queue, Queue{timeline.shared_from_this(), {}});
        }
        queue->entries.push_back({block, std::max(ticket, queue->entries.empty() ? 0 : queue->entries.back().ticket)});
        ++block->fences;
        ++waits_;
        bytes_ += block->requested;
        bytesAfterEverything_.add(&timeline == everything_ ? block->requested : 0);
    }

    /// Passes each block that waits for nothing any more to `release`.
    template <class Release> void drain(Release release) {
        for (auto& [timeline, entries] : queues_) {
            for (; !entries.empty() && timeline->reached(entries.front().ticket); entries.pop_front()) {
                Block* block = entries.front().block;
                --waits_;
                bytes_ -= block->requested;
                bytesAfterEverything_.subtract(timeline.get() == everything_ ? block->requested : 0);
                if (--block->fences == 0) {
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

    void clear() noexcept {
        queues_.clear();
        waits_ = bytes_ = 0;
        bytesAfterEverything_.set(0);
    }

    [[nodiscard]] bool empty() const noexcept { return waits_ == 0; }

    /// A block counts once for each wait.
    [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

    /// The part that waits for all work. Any thread may ask.
    [[nodiscard]] std::size_t bytesAfterEverything() const noexcept { return bytesAfterEverything_.get(); }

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

    std::size_t waits_ = 0;
    std::size_t bytes_ = 0;
    Counter bytesAfterEverything_;
    const Timeline* everything_;
    std::vector<Queue> queues_;
};

} // namespace Mila::Dnn::Compute::Detail
