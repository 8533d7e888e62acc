#pragma once

#include <Mila/Compute/Platform/Fork.hpp>
#include <Mila/Compute/Platform/Mutex.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Pool/Address.hpp>

#include <map>
#include <stdexcept>
#include <string>

namespace Mila::Dnn::Compute::Detail {

[[noreturn]] inline void throwAsleep(const std::string& pool) {
    throw std::logic_error(pool + " is asleep: call wake() first");
}

/// The addresses of all pools that sleep, so that a copy is refused even through a view that knows no owner.
class SleepingMemory {
public:
    static constexpr const char* processName = "SleepingMemory";

    /// Throws `std::logic_error` if the address lies in a pool that sleeps.
    static void refuse(const void* pointer) {
        if (auto& sleeping = processWide<SleepingMemory>(); sleeping.any_.load(std::memory_order_acquire))
            [[unlikely]] {
            sleeping.refuseListed(toAddress(pointer));
        }
    }

    /// The pool's name must outlive the entry.
    void add(Span span, const std::string& pool) {
        const Mutex::Guard guard(mutex_);
        entries_.try_emplace(span.address, Entry{span.end(), &pool});
        any_ = true;
    }

    /// Does nothing unless a span starts there.
    void remove(Address address) noexcept {
        if (any_) {
            const Mutex::Guard guard(mutex_);
            entries_.erase(address);
            any_ = !entries_.empty();
        }
    }

private:
    friend class ForkGuard;

    struct Entry {
        Address end;
        const std::string* pool;
    };

    [[gnu::cold]] void refuseListed(Address address) {
        const Mutex::Guard guard(mutex_);
        if (auto entry = entries_.upper_bound(address); entry != entries_.begin() && address < (--entry)->second.end) {
            throwAsleep(*entry->second.pool);
        }
    }

    void beforeFork() noexcept { mutex_.lock(); }
    void afterFork(bool /*inChild*/) noexcept { mutex_.unlock(); }

    std::atomic<bool> any_{false};
    Mutex mutex_;
    std::map<Address, Entry> entries_ MILA_GUARDED_BY(mutex_);
    ForkGuard forkGuard_{*this}; ///< Older than any pool's, so its lock comes after theirs.
};

} // namespace Mila::Dnn::Compute::Detail
