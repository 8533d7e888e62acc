#include <Mila/Compute/Pool/Pages/SleepingMemory.hpp>

#include <stdexcept>

namespace Mila::Dnn::Compute::Detail {

void throwAsleep(const std::string& pool) { throw std::logic_error(pool + " is asleep: call wake() first"); }

void SleepingMemory::refuse(const void* pointer) {
    if (auto& all = processWide<SleepingMemory>(); all.any_) [[unlikely]] {
        const Mutex::Guard guard(all.mutex_);
        if (const auto above = all.entries_.upper_bound(toAddress(pointer));
            above != all.entries_.begin() && toAddress(pointer) < std::prev(above)->second.end) {
            throwAsleep(*std::prev(above)->second.pool);
        }
    }
}

void SleepingMemory::add(Span span, const std::string& pool) {
    const Mutex::Guard guard(mutex_);
    entries_.try_emplace(span.address, Entry{span.end(), &pool});
    any_ = true;
}

void SleepingMemory::remove(Address address) noexcept {
    if (any_) {
        const Mutex::Guard guard(mutex_);
        entries_.erase(address);
        any_ = !entries_.empty();
    }
}

} // namespace Mila::Dnn::Compute::Detail
