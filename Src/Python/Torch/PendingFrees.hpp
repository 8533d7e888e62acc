#pragma once

#include "Ledger.hpp"

#include <Mila/Compute/Cuda/Context.hpp>

#include <deque>
#include <list>

namespace Mila::Python {

/// Freed blocks that other streams have used, which wait by PyTorch's rule: for an event on each user, which is
/// recorded once that is not capturing. Private pools need this, since their work never ends as the library sees it.
class PendingFrees {
public:
    struct Free {
        void* pointer = nullptr;
        Allocation allocation;
        std::size_t waits = 0;
    };

    [[nodiscard]] bool any() const noexcept { return any_.load(std::memory_order_relaxed); }

    void add(void* pointer, Allocation allocation) {
        const std::scoped_lock lock(mutex_);
        any_ = true;
        const auto free = frees_.insert(frees_.end(), Free{pointer, std::move(allocation)});
        free->waits = free->allocation.extras->users.size();
        for (const TorchStream& user : free->allocation.extras->users) {
            Queue& queue = queues_[user.handle()];
            queue.user = user;
            queue.unmarked.push_back(free);
            mark(queue);
        }
    }

    /// Takes out those that need wait no longer. Of each stream it asks no further than the first event that is busy.
    std::list<Free> collect() {
        std::list<Free> ended;
        const std::scoped_lock lock(mutex_);
        for (auto& [handle, queue] : queues_) {
            for (mark(queue); !queue.marked.empty() && queue.marked.front().first.ready(); queue.marked.pop_front()) {
                for (const auto free : queue.marked.front().second) {
                    if (--free->waits == 0) {
                        ended.splice(ended.end(), frees_, free);
                    }
                }
            }
        }
        std::erase_if(queues_,
                      [](const auto& entry) { return entry.second.marked.empty() && entry.second.unmarked.empty(); });
        any_ = !frees_.empty();
        return ended;
    }

    /// Whether any waits for a stream's work, and not only for the end of a capture.
    [[nodiscard]] bool anyBusy() {
        const std::scoped_lock lock(mutex_);
        return std::ranges::any_of(queues_, [](const auto& entry) { return !entry.second.marked.empty(); });
    }

    [[nodiscard]] std::map<void*, Allocation> all() {
        std::map<void*, Allocation> found;
        const std::scoped_lock lock(mutex_);
        for (const Free& free : frees_) {
            found.emplace(free.pointer, free.allocation);
        }
        return found;
    }

private:
    using Frees = std::vector<std::list<Free>::iterator>;

    /// Those that wait for one stream.
    struct Queue {
        TorchStream user;
        std::deque<std::pair<Event, Frees>> marked; ///< Oldest first.
        Frees unmarked;
    };

    static void mark(Queue& queue) {
        if (queue.unmarked.empty() || queue.user.capturing()) {
            return;
        }
        queue.user.use([&](const StreamRef& stream) {
            Event event(queue.user.lasts() ? Detail::deviceOfStream(stream) : Detail::Context::of(stream.get()).device);
            event.record(stream);
            queue.marked.emplace_back(std::move(event), std::exchange(queue.unmarked, {}));
        });
    }

    std::atomic<bool> any_{false};
    std::mutex mutex_;
    std::list<Free> frees_;
    std::map<cudaStream_t, Queue> queues_;
};

} // namespace Mila::Python
