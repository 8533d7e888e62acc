#pragma once

#include <Mila/Compute/Pool/Tuning.hpp>

#include <algorithm>
#include <array>
#include <span>

namespace Mila::Dnn::Compute::Detail {

/// How far some work follows other timelines: a vector clock. When it is full it forgets the oldest, which is safe.
class Horizon {
public:
    [[nodiscard]] bool covers(std::uint64_t timeline, std::uint64_t ticket) const noexcept {
        const auto known = entries();
        const auto entry = std::ranges::find(known, timeline, &Entry::timeline);
        return entry != known.end() && ticket <= entry->ticket;
    }

    void add(std::uint64_t timeline, std::uint64_t ticket) noexcept {
        const auto known = entries();
        auto place = static_cast<std::size_t>(std::ranges::find(known, timeline, &Entry::timeline) - known.begin());
        if (place < count_ && ticket <= entries_[place].ticket) {
            return;
        }
        if (place == count_) {
            count_ = std::min(count_ + 1, entries_.size());
            place = count_ - 1;
        }
        std::shift_right(entries_.begin(), entries_.begin() + static_cast<std::ptrdiff_t>(place) + 1, 1);
        entries_.front() = {timeline, ticket};
    }

    void add(const Horizon& other) noexcept {
        for (std::size_t index = other.count_; index-- > 0;) {
            add(other.entries_[index].timeline, other.entries_[index].ticket);
        }
    }

private:
    struct Entry {
        std::uint64_t timeline = 0;
        std::uint64_t ticket = 0;
    };

    [[nodiscard]] std::span<const Entry> entries() const noexcept { return {entries_.data(), count_}; }

    std::size_t count_ = 0;
    std::array<Entry, Tuning::mostFollowed> entries_{}; ///< Newest first.
};

} // namespace Mila::Dnn::Compute::Detail
