#pragma once

#include <Mila/Compute/Pool/Pages/PageTable.hpp>

#include <ranges>

namespace Mila::Dnn::Compute::Detail {

/// The most that a lane's holes can give to one stitch: their whole pages, the largest part-page
/// that can come first, and the largest that can come last.
class StitchPlan {
public:
    /// `holes` come smallest first. The tail, which may be empty, is used last, so that it stays whole.
    StitchPlan(const PageTable& pages, std::span<const Span> holes, Span tail) {
        for (const Span hole : holes | std::views::reverse) {
            consider(pages, hole);
        }
        if (tail.size != 0) {
            consider(pages, tail);
        }
        parts_.push_back(last_);
    }

    [[nodiscard]] std::size_t bytes() const noexcept {
        std::size_t total = 0;
        for (const Span part : parts_) {
            total += part.size;
        }
        return total;
    }

    /// The pieces of a stitch of at least `size` bytes, which must be within `bytes()`.
    [[nodiscard]] std::vector<Span> pieces(const PageTable& pages, std::size_t size) const {
        std::vector<Span> chosen;
        for (Span part : parts_) {
            if (size == 0 || part.size == 0) {
                continue;
            }
            if (part.size > size) { // Keep it up to the next boundary: a larger request can use that.
                const auto rest = pages.betweenBoundaries({part.address + size, part.size - size});
                part.size = (rest ? rest->address : part.end()) - part.address;
            }
            size -= std::min(size, part.size);
            chosen.push_back(part);
        }
        return chosen;
    }

private:
    void consider(const PageTable& pages, Span hole) {
        if (const auto body = pages.betweenBoundaries(hole)) {
            const Span head{hole.address, body->address - hole.address};
            const Span foot{body->end(), hole.end() - body->end()};
            parts_.front() = std::ranges::max(parts_.front(), head, {}, &Span::size);
            last_ = std::ranges::max(last_, foot, {}, &Span::size);
            parts_.push_back(*body);
        }
    }

    std::vector<Span> parts_{Span{}};
    Span last_;
};

} // namespace Mila::Dnn::Compute::Detail
