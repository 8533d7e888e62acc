#pragma once

#include <Mila/Compute/Tensor/TensorView.hpp>

#include <algorithm>
#include <span>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// A strided copy, reduced to runs of bytes and as few axes as step over them.
struct CopyPlan {
    struct Axis {
        std::size_t count = 1;
        std::size_t fromStep = 0; ///< In bytes.
        std::size_t toStep = 0;
    };

    /// Takes axes that step in elements. Throws `std::invalid_argument` if a run would split a byte.
    static CopyPlan reduce(std::vector<Axis> axes, std::size_t elementBits);

    /// The views have one shape, which is not empty.
    template <class From, class To> static CopyPlan between(const From& from, const To& to, std::size_t elementBits) {
        if (from.contiguous() && to.contiguous()) [[likely]] {
            return {to.bytes(), {}};
        }
        std::vector<Axis> axes;
        const std::size_t rank = to.shape().size();
        axes.reserve(rank);
        for (std::size_t axis = 0; axis != rank; ++axis) {
            axes.push_back({to.extent(axis), from.stride(axis), to.stride(axis)});
        }
        return reduce(std::move(axes), elementBits);
    }

    /// From one side's first byte to just past its last.
    [[nodiscard]] std::span<const std::byte> spanAt(const std::byte* start, std::size_t Axis::* step) const noexcept {
        std::size_t size = runBytes;
        for (const Axis& axis : axes) {
            size += (axis.count - 1) * axis.*step;
        }
        return {start, size};
    }

    /// Calls `visit(fromOffset, toOffset)` for each combination of the axes.
    template <class Visitor>
    static void forEachOffset(std::span<const Axis> axes, const Visitor& visit, std::size_t from = 0,
                              std::size_t to = 0) {
        if (axes.empty()) {
            visit(from, to);
            return;
        }
        const Axis outer = axes.back();
        for (std::size_t i = 0; i < outer.count; ++i) {
            if (axes.size() == 1) {
                visit(from + i * outer.fromStep, to + i * outer.toStep);
            } else {
                forEachOffset(axes.first(axes.size() - 1), visit, from + i * outer.fromStep, to + i * outer.toStep);
            }
        }
    }

    [[nodiscard]] std::size_t bytes() const noexcept {
        std::size_t total = runBytes;
        for (const Axis& axis : axes) {
            total *= axis.count;
        }
        return total;
    }

    /// The same copy, to or from a dense temporary.
    [[nodiscard]] CopyPlan withDense(std::size_t Axis::* side) const;

    std::size_t runBytes = 0;
    std::vector<Axis> axes; ///< Innermost first.
};

/// A plan, which must outlive this, cut into parts that each write their own elements.
class CopyParts {
public:
    struct Part {
        std::size_t from = 0; ///< Offsets in bytes.
        std::size_t to = 0;
        CopyPlan plan;
    };

    /// No part has more than `most` bytes. Runs are cut only at multiples of that.
    CopyParts(const CopyPlan& plan, std::size_t most);

    [[nodiscard]] std::size_t size() const noexcept { return size_; }
    Part operator[](std::size_t index) const;

    /// Calls `visit(fromOffset, toOffset, plan)` for each part in turn.
    template <class Visitor> void forEach(const Visitor& visit) const {
        for (std::size_t index = 0; index < size_; ++index) {
            const Part part = (*this)[index];
            visit(part.from, part.to, part.plan);
        }
    }

private:
    /// The bytes of a run count as the first axis.
    [[nodiscard]] CopyPlan::Axis axis(std::size_t number) const;

    const CopyPlan* plan_;
    std::size_t cut_ = 0; ///< A part has all of the axes before this one, and one position of those after it.
    std::size_t positions_; ///< How many it has of that one.
    std::size_t size_ = 1;
};

} // namespace Mila::Dnn::Compute::Detail
