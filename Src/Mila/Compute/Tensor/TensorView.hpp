#pragma once

#include <Mila/Compute/Resources/UseRecorder.hpp>
#include <Mila/Compute/Tensor/Elements.hpp>
#include <Mila/Compute/Tensor/Shape.hpp>
#include <Mila/Compute/Traits/MemoryResourceTraits.hpp>

#include <algorithm>

namespace Mila::Dnn::Compute {
namespace Detail {

// nvcc's host pass instantiates kernels too, so there only a call that is emitted may be an error.
#if defined(__CUDA_ARCH__)
template <class R> __device__ void guardAccess() {}
#elif defined(__CUDACC__)
[[gnu::error("The host cannot access this resource's memory: copy it to a host-accessible resource first")]] void
hostAccessToDeviceMemory();
template <class R> void guardAccess() {
    if constexpr (!IsHostMemoryResource<R>) {
        hostAccessToDeviceMemory();
    }
}
#else
template <class R> void guardAccess() { static_assert(checkHostAccess<R>()); }
#endif

template <class R> struct Innermost : std::type_identity<R> {};
template <class R>
    requires requires { typename R::Upstream; }
struct Innermost<R> : Innermost<typename R::Upstream> {};

} // namespace Detail

/// The resource that `R`'s memory comes from in the end: `R`, unless that is a `Budget` or a `Region`.
template <class R> using MemoryOf = typename Detail::Innermost<R>::type;

/// The block that a view lies in, so that the library's calls can mark it as used.
struct ViewOwner {
    UseRecorder recorder;
    const void* block = nullptr;

    /// A call without a stream has ended on return, and leaves nothing to mark.
    void use(const StreamRef& stream) const {
        if (stream.usable()) {
            recorder(block, stream);
        }
    }
};

/// Elements in `R`'s kind of memory, with a shape and strides. It owns nothing, and goes into kernels by value.
/// Interop/Mdspan.hpp converts it to and from CCCL's `mdspan`, which GCC 15 cannot export from a module.
template <class T, class R, std::size_t Rank = 1> class TensorView {
    static_assert(checkMemoryResource<R>());
    static_assert(std::is_trivially_copyable_v<T>, "A tensor's elements must be trivially copyable");

public:
    using Resource = R;
    using value_type = std::remove_cv_t<T>;

    static constexpr std::size_t rank = Rank;

    TensorView() : TensorView(nullptr, Shape<Rank>()) {}

    /// Row-major elements in memory that another owns.
    TensorView(T* data, const Shape<Rank>& shape) : TensorView(data, shape, Detail::denseStrides(shape)) {}

    /// Throws `std::length_error` if the elements would span more than can be represented.
    TensorView(T* data, const Shape<Rank>& shape, const Shape<Rank>& strides, const ViewOwner& owner = {})
        : data_(data), owner_(owner) {
        std::size_t count = 1;
        std::size_t span = 1;
        for (std::size_t axis = 0; axis != Rank; ++axis) {
            axes_[axis] = {shape[axis], strides[axis]};
            count = Detail::checkedOffset(count, shape[axis]);
            span = Detail::checkedOffset(shape[axis] != 0 ? shape[axis] - 1 : 0, strides[axis], span);
        }
        Detail::checkedOffset(std::max(count, span), sizeof(T));
    }

    template <class U>
        requires std::same_as<const U, T> && (!std::is_const_v<U>)
    TensorView(const TensorView<U, R, Rank>& other)
        : TensorView(other.data(), other.shape(), other.strides(), other.owner()) {}

    /// An element. On the host it compiles only for memory that the host can access.
    template <std::integral... Indices>
        requires(!IsPacked<T>)
    MILA_COMPUTE_ANYWHERE T& operator()(Indices... indices) const {
        return data_[offsetOf(indices...)];
    }

    /// A packed element.
    template <std::integral... Indices>
        requires IsPacked<T>
    MILA_COMPUTE_ANYWHERE value_type operator()(Indices... indices) const {
        const std::size_t at = offsetOf(indices...);
        return {static_cast<std::uint8_t>((data_[at / 2].bits >> (at % 2 * 4)) & 0xFU)};
    }

    /// Writes a packed element. Two threads must not write the same byte.
    template <std::integral... Indices>
        requires IsPacked<T>
    MILA_COMPUTE_ANYWHERE void set(value_type value, Indices... indices) const {
        const std::size_t at = offsetOf(indices...);
        const std::size_t shift = at % 2 * 4;
        data_[at / 2].bits =
            static_cast<std::uint8_t>((data_[at / 2].bits & (0xF0U >> shift)) | ((value.bits & 0xFU) << shift));
    }

    [[nodiscard]] MILA_COMPUTE_ANYWHERE T* data() const noexcept { return data_; }
    [[nodiscard]] MILA_COMPUTE_ANYWHERE const ViewOwner& owner() const noexcept { return owner_; }
    [[nodiscard]] MILA_COMPUTE_ANYWHERE std::size_t extent(std::size_t axis) const noexcept {
        return axes_[axis].extent;
    }
    [[nodiscard]] MILA_COMPUTE_ANYWHERE std::size_t stride(std::size_t axis) const noexcept {
        return axes_[axis].stride;
    }

    /// The number of elements.
    [[nodiscard]] MILA_COMPUTE_ANYWHERE std::size_t size() const noexcept {
        std::size_t count = 1;
        for (std::size_t axis = 0; axis != Rank; ++axis) {
            count *= extent(axis);
        }
        return count;
    }

    [[nodiscard]] Shape<Rank> shape() const noexcept { return eachAxis(&Axis::extent); }
    [[nodiscard]] Shape<Rank> strides() const noexcept { return eachAxis(&Axis::stride); }

    /// What the elements take, and what they span with the gaps between them.
    [[nodiscard]] std::size_t bytes() const noexcept { return bytesFor<T>(size()); }
    [[nodiscard]] std::size_t spannedBytes() const noexcept { return bytesFor<T>(span()); }

    /// Whether the elements are in row-major order with no gaps.
    [[nodiscard]] bool contiguous() const noexcept {
        std::size_t dense = 1;
        for (std::size_t axis = Rank; axis-- > 0; dense *= extent(axis)) {
            if (extent(axis) > 1 && stride(axis) != dense) {
                return size() == 0;
            }
        }
        return true;
    }

    /// `count` positions of an axis, from `first` on. Throws `std::out_of_range`, also where that would split a byte.
    [[nodiscard]] TensorView slice(std::size_t axis, std::size_t first, std::size_t count) const {
        Shape<Rank> sizes = shape();
        if (first > sizes.at(axis) || count > sizes[axis] - first) {
            throw std::out_of_range("this slice does not lie within the tensor");
        }
        sizes[axis] = count;
        const std::size_t offset = count != 0 && size() != 0 ? first * stride(axis) : 0;
        const TensorView part(data_ + (IsPacked<T> ? offset / 2 : offset), sizes, strides(), owner_);
        const std::size_t end = offset + part.span();
        if (IsPacked<T> && (offset % 2 != 0 || (end % 2 != 0 && end != span()))) {
            throw std::out_of_range("a slice of packed elements must not split a byte");
        }
        return part;
    }

    /// The same elements, with two axes exchanged.
    [[nodiscard]] TensorView transposed(std::size_t first = 0, std::size_t second = 1) const {
        Shape<Rank> sizes = shape();
        Shape<Rank> steps = strides();
        std::swap(sizes.at(first), sizes.at(second));
        std::swap(steps[first], steps[second]);
        return {data_, sizes, steps, owner_};
    }

    /// The same contiguous elements in another shape. Throws `std::invalid_argument`.
    template <std::size_t NewRank> [[nodiscard]] TensorView<T, R, NewRank> reshaped(const Shape<NewRank>& sizes) const {
        const TensorView<T, R, NewRank> result(data_, sizes, Detail::denseStrides(sizes), owner_);
        if (!contiguous() || result.size() != size()) {
            throw std::invalid_argument(
                "only contiguous elements can be reshaped, and their number must stay the same");
        }
        return result;
    }

    /// So that calls take views and buffers alike.
    [[nodiscard]] const TensorView& view() const noexcept { return *this; }

private:
    struct Axis {
        std::size_t extent = 1;
        std::size_t stride = 0;
    };

    template <class... Indices> MILA_COMPUTE_ANYWHERE std::size_t offsetOf(Indices... indices) const {
        static_assert(sizeof...(Indices) == Rank, "An element needs one index for each axis");
        Detail::guardAccess<R>();
        std::size_t offset = 0;
        [[maybe_unused]] std::size_t axis = 0;
        ((offset += static_cast<std::size_t>(indices) * stride(axis++)), ...);
        return offset;
    }

    /// From the first element to just past the last.
    [[nodiscard]] std::size_t span() const noexcept {
        std::size_t elements = 1;
        for (const Axis& axis : axes_) {
            elements += (axis.extent - 1) * axis.stride;
        }
        return size() != 0 ? elements : 0;
    }

    [[nodiscard]] Shape<Rank> eachAxis(std::size_t Axis::* value) const noexcept {
        Shape<Rank> values;
        for (std::size_t axis = 0; axis != Rank; ++axis) {
            values[axis] = axes_[axis].*value;
        }
        return values;
    }

    T* data_;
    Axis axes_[Rank != 0 ? Rank : 1]; // NOLINT(modernize-avoid-c-arrays): kernels cannot call std::array's members.
    ViewOwner owner_;
};

/// A view, or something that has one.
template <class T>
concept IsTensor = requires(T& tensor) { tensor.view().owner(); };

} // namespace Mila::Dnn::Compute
