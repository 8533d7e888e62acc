#pragma once

#include <Mila/Compute/Pool/PageSource.hpp>

#include <algorithm>
#include <span>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// Spans laid end to end, so that a transfer can divide them evenly whatever their sizes.
class Parcels {
public:
    explicit Parcels(std::span<const Span> spans) : spans_(spans) {
        for (const Span span : spans) {
            ends_.push_back(bytes() + span.size);
        }
    }

    [[nodiscard]] std::size_t bytes() const noexcept { return ends_.empty() ? 0 : ends_.back(); }

    /// Calls `visit(number of a span, part of it, bytes before that)` for all that lies in the `count` bytes from
    /// `offset` on.
    template <class Visitor> void forEachPart(std::size_t offset, std::size_t count, Visitor visit) const {
        auto index = static_cast<std::size_t>(std::ranges::upper_bound(ends_, offset) - ends_.begin());
        for (std::size_t done = 0; done < count && index < spans_.size(); ++index) {
            const std::size_t rest = ends_[index] - (offset + done);
            const Span part{spans_[index].end() - rest, std::min(rest, count - done)};
            visit(index, part, done);
            done += part.size;
        }
    }

private:
    std::span<const Span> spans_;
    std::vector<std::size_t> ends_;
};

/// Carries out a transfer of memory that the host can touch, on several threads.
void transferInPlace(const PageSource::Transfer& transfer);

} // namespace Mila::Dnn::Compute::Detail
