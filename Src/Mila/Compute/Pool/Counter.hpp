#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <atomic>
#include <cstddef>

namespace Mila::Dnn::Compute::Detail {

/// A number that one thread at a time changes, and any may read. It orders nothing: a reader without the owner's lock
/// takes it as an estimate, and checks under that lock before it touches memory.
class Counter {
public:
    Counter() = default;
    explicit Counter(std::size_t value) noexcept : value_(value) {}

    [[nodiscard, gnu::always_inline]] std::size_t get() const noexcept {
        return value_.load(std::memory_order_relaxed);
    }
    [[gnu::always_inline]] void set(std::size_t value) noexcept { value_.store(value, std::memory_order_relaxed); }

    /// Returns the sum.
    [[gnu::always_inline]] std::size_t add(std::size_t value) noexcept {
        value += get();
        set(value);
        return value;
    }

    [[gnu::always_inline]] void subtract(std::size_t value) noexcept { set(get() - value); }

private:
    std::atomic<std::size_t> value_{0};
};

} // namespace Mila::Dnn::Compute::Detail
