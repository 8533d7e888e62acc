#include <Mila/Compute/Platform/Fork.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Platform/System.hpp>

#include <mutex>
#include <utility>

namespace Mila::Dnn::Compute::Detail {

// The CPU pool makes this while the library is loaded, before any thread can fork half-way through.
struct ForkGuard::List {
    static constexpr const char* processName = "ForkGuards";

    List() {
        System::onFork([] { processWide<List>().lockAll(); }, [] { processWide<List>().unlockAll(false); },
                       [] { processWide<List>().unlockAll(true); });
    }

    void lockAll() {
        mutex.lock();
        for (const ForkGuard* guard = newest; guard != nullptr; guard = guard->older_) {
            guard->before_(guard->owner_);
        }
    }

    void unlockAll(bool inChild) {
        const ForkGuard* guard = newest;
        while (guard != nullptr && guard->older_ != nullptr) {
            guard = guard->older_;
        }
        for (; guard != nullptr; guard = guard->newer_) {
            guard->after_(guard->owner_, inChild);
        }
        mutex.unlock();
    }

    std::mutex mutex;
    ForkGuard* newest = nullptr;
};

void ForkGuard::enlist() {
    List& list = processWide<List>();
    const std::scoped_lock lock(list.mutex);
    if (older_ = std::exchange(list.newest, this); older_ != nullptr) {
        older_->newer_ = this;
    }
}

void ForkGuard::forEachOwner(std::string_view kind, const std::function<void(void*)>& visit) {
    List& list = processWide<List>();
    const std::scoped_lock lock(list.mutex);
    for (const ForkGuard* guard = list.newest; guard != nullptr; guard = guard->older_) {
        if (guard->kind_ == kind) {
            visit(guard->owner_);
        }
    }
}

ForkGuard::~ForkGuard() {
    List& list = processWide<List>();
    const std::scoped_lock lock(list.mutex);
    (newer_ != nullptr ? newer_->older_ : list.newest) = older_;
    if (older_ != nullptr) {
        older_->newer_ = newer_;
    }
}

} // namespace Mila::Dnn::Compute::Detail
