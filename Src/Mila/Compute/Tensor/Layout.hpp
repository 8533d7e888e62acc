// What static and run-time views share: the arithmetic of shapes and strides.
#pragma once

#include <Mila/Compute/Tensor/Shape.hpp>

#include <algorithm>
#include <climits>

namespace Mila::Dnn::Compute::Detail {

/// `Sizes` is a `Shape` or an `AnyShape`.
template <class Sizes> struct Layout {
    /// Throws `std::length_error` if the elements would span more than can be represented.
    void check(std::size_t elementBytes) const {
        std::size_t count = 1;
        std::size_t reach = 1;
        for (std::size_t axis = 0; axis != shape.size(); ++axis) {
            count = checkedOffset(count, shape[axis]);
            reach = checkedOffset(shape[axis] != 0 ? shape[axis] - 1 : 0, strides[axis], reach);
        }
        checkedOffset(std::max(count, reach), elementBytes);
    }

    [[nodiscard]] std::size_t size() const noexcept {
        std::size_t count = 1;
        for (const std::size_t extent : shape) {
            count *= extent;
        }
        return count;
    }

    /// From the first element to just past the last.
    [[nodiscard]] std::size_t span() const noexcept {
        std::size_t elements = 1;
        for (std::size_t axis = 0; axis != shape.size(); ++axis) {
            elements += (shape[axis] - 1) * strides[axis];
        }
        return size() != 0 ? elements : 0;
    }

    [[nodiscard]] bool contiguous() const noexcept {
        std::size_t dense = 1;
        for (std::size_t axis = shape.size(); axis-- > 0; dense *= shape[axis]) {
            if (shape[axis] > 1 && strides[axis] != dense) {
                return size() == 0;
            }
        }
        return true;
    }

    /// Keeps `count` positions of an axis. Returns how many bytes the first element has moved.
    std::size_t narrow(std::size_t axis, std::size_t first, std::size_t count, std::size_t elementBits) {
        if (axis >= shape.size() || first > shape[axis] || count > shape[axis] - first) {
            throw std::out_of_range("this slice does not lie within the tensor");
        }
        const std::size_t whole = span();
        shape[axis] = count;
        const std::size_t offset = size() != 0 ? first * strides[axis] : 0;
        if (elementBits >= CHAR_BIT) {
            return offset * (elementBits / CHAR_BIT);
        }
        if (const std::size_t end = offset + span(); offset % 2 != 0 || (end % 2 != 0 && end != whole)) {
            throw std::out_of_range("a slice of packed elements must not split a byte");
        }
        return offset / 2;
    }

    void exchange(std::size_t first, std::size_t second) {
        std::swap(shape.at(first), shape.at(second));
        std::swap(strides[first], strides[second]);
    }

    void checkReshapeTo(std::size_t count) const {
        if (!contiguous() || count != size()) {
            throw std::invalid_argument(
                "only contiguous elements can be reshaped, and their number must stay the same");
        }
    }

    Sizes shape;
    Sizes strides;
};

} // namespace Mila::Dnn::Compute::Detail
