#pragma once

#include <Mila/Compute/Pool/Address.hpp>
#include <Mila/Compute/Pool/Counter.hpp>

#include <algorithm>
#include <atomic>
#include <new>

namespace Mila::Dnn::Compute::Detail {

/// What a pool holds, and may hold. What a region takes counts in its parent's quota too. Thread-safe.
class Quota {
public:
    explicit Quota(Quota* parent) noexcept : parent_(parent) {}

    /// Throws `std::bad_alloc` if a limit would be passed.
    void take(std::size_t bytes) {
        if (!tryTake(bytes)) {
            throw std::bad_alloc();
        }
        if (parent_ != nullptr && !parent_->tryTake(bytes)) {
            held_ -= bytes;
            throw std::bad_alloc();
        }
    }

    void give(std::size_t bytes) noexcept {
        for (Quota* quota = this; quota != nullptr; quota = quota->parent_) {
            quota->held_ -= bytes;
        }
    }

    /// Call it once a growth has succeeded, so that one which is undone leaves no peak.
    void notePeak() noexcept {
        for (Quota* quota = this; quota != nullptr; quota = quota->parent_) {
            raiseTo(quota->peak_, quota->held());
        }
    }

    /// What could be taken now.
    [[nodiscard]] std::size_t room() const noexcept {
        return std::min(roomAbove(held()), parent_ != nullptr ? parent_->roomAbove(parent_->held()) : unbounded);
    }

    [[nodiscard]] std::size_t held() const noexcept { return held_; }
    [[nodiscard]] std::size_t peak() const noexcept { return std::max(peak_.load(), held()); }
    [[nodiscard]] std::size_t limit() const noexcept { return limit_; }
    void setLimit(std::size_t bytes) noexcept { limit_ = bytes; }
    void resetPeak() noexcept { peak_ = held(); }

private:
    [[nodiscard]] std::size_t roomAbove(std::size_t held) const noexcept { return beyond(limit(), held); }

    bool tryTake(std::size_t bytes) noexcept {
        for (std::size_t held = held_; bytes <= roomAbove(held);) {
            if (held_.compare_exchange_weak(held, held + bytes)) {
                return true;
            }
        }
        return false;
    }

    Quota* parent_;
    std::atomic<std::size_t> held_{0};
    std::atomic<std::size_t> peak_{0};
    std::atomic<std::size_t> limit_{unbounded};
};

} // namespace Mila::Dnn::Compute::Detail
