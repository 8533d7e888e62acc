#pragma once

#include <Mila/Compute/Platform/Fork.hpp>
#include <Mila/Compute/Platform/Mutex.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Pool/Address.hpp>

#include <map>
#include <string>

namespace Mila::Dnn::Compute::Detail {

[[noreturn]] void throwAsleep(const std::string& pool);

/// The addresses of all pools that sleep, so that a copy is refused even through a view that knows no owner.
class SleepingMemory {
public:
    static constexpr const char* processName = "SleepingMemory";

    /// Throws `std::logic_error` if the address lies in a pool that sleeps.
    static void refuse(const void* pointer);

    /// The pool's name must outlive the entry.
    void add(Span span, const std::string& pool);

    /// Does nothing unless a span starts there.
    void remove(Address address) noexcept;

private:
    friend class ForkGuard;

    struct Entry {
        Address end;
        const std::string* pool;
    };

    void beforeFork() noexcept { mutex_.lock(); }
    void afterFork(bool /*inChild*/) noexcept { mutex_.unlock(); }

    std::atomic<bool> any_{false};
    Mutex mutex_;
    std::map<Address, Entry> entries_ MILA_GUARDED_BY(mutex_);
    ForkGuard forkGuard_{*this}; ///< Older than any pool's, so its lock comes after theirs.
};

} // namespace Mila::Dnn::Compute::Detail
