#pragma once

#include "Ledger.hpp"

#include <Mila/Compute/Cuda/Context.hpp>

#include <list>

namespace Mila::Python {

/// Freed blocks of private pools that other streams have used. Such a pool's work never ends as the library sees it, so
/// these wait here, by PyTorch's rule: for an event on each user, which is recorded once that is not capturing.
class PendingFrees {
public:
    struct Free {
        void* pointer = nullptr;
        Allocation allocation;
        std::vector<TorchStream> unmarked;
        std::vector<Event> events;
    };

    [[nodiscard]] bool any() const noexcept { return any_.load(std::memory_order_relaxed); }

    void add(void* pointer, Allocation allocation) {
        auto users = allocation.extras->users;
        const std::scoped_lock lock(mutex_);
        any_ = true;
        mark(frees_.emplace_back(Free{pointer, std::move(allocation), std::move(users), {}}));
    }

    /// Takes out those that need wait no longer. It asks no further than the first that is still busy.
    std::list<Free> collect() {
        std::list<Free> ended;
        const std::scoped_lock lock(mutex_);
        std::ranges::for_each(frees_, mark);
        for (auto next = frees_.begin(); next != frees_.end() && std::ranges::all_of(next->events, &Event::ready);) {
            if (const auto free = next++; free->unmarked.empty()) {
                ended.splice(ended.end(), frees_, free);
            }
        }
        any_ = !frees_.empty();
        return ended;
    }

    /// Whether any waits for a stream's work, and not only for the end of a capture.
    [[nodiscard]] bool anyBusy() {
        const std::scoped_lock lock(mutex_);
        return std::ranges::any_of(frees_,
                                   [](const Free& free) { return !std::ranges::all_of(free.events, &Event::ready); });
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
    static void mark(Free& free) {
        for (auto user = free.unmarked.begin(); user != free.unmarked.end();) {
            if (user->capturing()) {
                ++user;
                continue;
            }
            user->use([&](const StreamRef& stream) {
                Event event(user->lasts() ? Detail::deviceOfStream(stream) : Detail::Context::of(stream.get()).device);
                event.record(stream);
                free.events.push_back(std::move(event));
            });
            user = free.unmarked.erase(user);
        }
    }

    std::atomic<bool> any_{false};
    std::mutex mutex_;
    std::list<Free> frees_; ///< Oldest first.
};

} // namespace Mila::Python
