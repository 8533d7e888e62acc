#pragma once

#include <Mila/Compute/Tensor/TensorBuffer.hpp>

namespace Mila::Dnn::Compute {

/// A buffer that grows along its first axis without moving or copying, as a KV cache does.
///
/// Device and CPU memory is held page by page, and none while there are no rows. Memory that cannot be mapped so is
/// taken whole at the start.
template <class T, class R, std::size_t Rank = 1>
class GrowingBuffer : public Detail::ViewCalls<GrowingBuffer<T, R, Rank>> {
public:
    /// Starts with no rows. `largest` is the shape that it may reach.
    explicit GrowingBuffer(const Shape<Rank>& largest, const ResourceRef<R>& resource = {},
                           const StreamRef& stream = {})
        : allocation_(resource, stream, 0, alignof(T), Detail::bytesOfShape<T>(largest)), shape_(largest),
          capacity_(std::exchange(shape_[0], 0)) {}

    /// In the default resource, on the stream's device.
    template <Detail::IsStream Queue>
    GrowingBuffer(const Shape<Rank>& largest, const Queue& stream) : GrowingBuffer(largest, {}, stream) {}

    GrowingBuffer(GrowingBuffer&& other) noexcept
        : allocation_(std::move(other.allocation_)), shape_(std::exchange(other.shape_, {})),
          capacity_(std::exchange(other.capacity_, 0)) {}

    GrowingBuffer& operator=(GrowingBuffer other) noexcept {
        std::swap(allocation_, other.allocation_);
        std::swap(shape_, other.shape_);
        std::swap(capacity_, other.capacity_);
        return *this;
    }

    ~GrowingBuffer() = default;

    /// Sets the first axis. New rows are uninitialised. The pages of rows that go return to the pool, after the work
    /// that is queued on them. If it throws `std::length_error` or `OutOfMemory`, the buffer is as it was.
    void resize(std::size_t rows) {
        if (rows > capacity_) {
            throw std::length_error("a growing buffer cannot pass the largest shape that it was made with");
        }
        Shape<Rank> shape = shape_;
        shape[0] = rows;
        allocation_.resize(Detail::bytesOfShape<T>(shape));
        shape_ = shape;
    }

    [[nodiscard]] auto view() { return allocation_.template view<T>(shape_); }
    [[nodiscard]] auto view() const { return allocation_.template view<const T>(shape_); }
    [[nodiscard]] std::size_t rows() const noexcept { return shape_[0]; }
    [[nodiscard]] std::size_t capacity() const noexcept { return capacity_; }

    /// Marks the buffer as used by your own kernels on another stream.
    void recordUse(const StreamRef& stream) const { allocation_.recordUse(stream); }

private:
    Detail::Allocation<R> allocation_;
    Shape<Rank> shape_;
    std::size_t capacity_;
};

} // namespace Mila::Dnn::Compute
