#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>

#include <atomic>
#include <cstddef>

namespace Mila::Dnn::Compute::Detail {

template <class T> void raiseTo(std::atomic<T>& value, std::type_identity_t<T> least) noexcept {
    for (T now = value; now < least && !value.compare_exchange_weak(now, least);) {
    }
}

/// A number that one thread at a time changes, and any may read. It orders nothing: a reader without the owner's lock
/// takes it as an estimate, and checks under that lock before it touches memory.
class Counter {
public:
    Counter() = default;
    explicit Counter(std::size_t value) noexcept : value_(value) {}

    [[nodiscard, MILA_COMPUTE_INLINE]] std::size_t get() const noexcept {
        return value_.load(std::memory_order_relaxed);
    }
    [[MILA_COMPUTE_INLINE]] void set(std::size_t value) noexcept { value_.store(value, std::memory_order_relaxed); }

    /// Returns the sum.
    [[MILA_COMPUTE_INLINE]] std::size_t add(std::size_t value) noexcept {
        value += get();
        set(value);
        return value;
    }

    [[MILA_COMPUTE_INLINE]] void subtract(std::size_t value) noexcept { set(get() - value); }

private:
    std::atomic<std::size_t> value_{0};
};

} // namespace Mila::Dnn::Compute::Detail
