#pragma once

#include <Mila/Compute/Pool/Pool.hpp>

namespace Mila::Dnn::Compute {
namespace Detail {

/// A pool's list of its regions, each of which is a pool. Thread-safe.
class Regions {
public:
    using List = std::vector<std::shared_ptr<Pool>>;

    /// The regions at one moment, oldest first. They live as long as this does. Taking one allocates nothing.
    class Snapshot {
    public:
        explicit Snapshot(std::shared_ptr<const List> list) noexcept : list_(std::move(list)) {}
        [[nodiscard]] const std::shared_ptr<Pool>* begin() const noexcept { return list_ ? list_->data() : nullptr; }
        [[nodiscard]] const std::shared_ptr<Pool>* end() const noexcept {
            return begin() + (list_ ? list_->size() : 0);
        }

    private:
        std::shared_ptr<const List> list_;
    };

    [[nodiscard]] Snapshot all() noexcept {
        if (!any_) {
            return Snapshot(nullptr);
        }
        const Mutex::Guard guard(mutex_);
        return Snapshot(list_);
    }

    /// Returns the watcher that the region must be given.
    PageWatcher add(std::shared_ptr<Pool> region) {
        const Mutex::Guard guard(mutex_);
        auto list = list_ ? std::make_shared<List>(*list_) : std::make_shared<List>();
        list->push_back(std::move(region));
        PageWatcher watcher = watcher_;
        list_ = std::move(list);
        any_ = anyEver_ = true;
        return watcher;
    }

    /// Removes those for which `gone(region, counts)` is true. It adds their counts, and takes no lock.
    template <class Gone> void removeIf(Gone gone) {
        std::shared_ptr<const List> before; // A pool is destroyed with no lock held.
        const Mutex::Guard guard(mutex_);
        if (list_) {
            auto list = std::make_shared<List>(*list_);
            std::erase_if(*list, [&](const auto& region) MILA_UNCHECKED_LOCKS { return gone(*region, former_); });
            any_ = !list->empty();
            before = std::exchange(list_, std::move(list));
        }
    }

    /// The counts of the regions that were removed.
    [[nodiscard]] MemoryStatistics former() {
        if (!anyEver_) {
            return {};
        }
        const Mutex::Guard guard(mutex_);
        return former_;
    }

    /// For regions that are yet to come.
    void setWatcher(PageWatcher watcher) {
        const Mutex::Guard guard(mutex_);
        watcher_ = std::move(watcher);
    }

    /// For a fork.
    Mutex& mutex() noexcept { return mutex_; }

private:
    std::atomic<bool> any_{false};
    std::atomic<bool> anyEver_{false};
    Mutex mutex_;
    std::shared_ptr<const List> list_ MILA_GUARDED_BY(mutex_);
    MemoryStatistics former_ MILA_GUARDED_BY(mutex_);
    PageWatcher watcher_ MILA_GUARDED_BY(mutex_);
};

} // namespace Detail

template <class Attempt> bool Pool::findMember(Attempt attempt) {
    return attempt(*this) ||
           std::ranges::any_of(regions_->all(), [&attempt](const auto& region) { return attempt(*region); });
}

} // namespace Mila::Dnn::Compute
