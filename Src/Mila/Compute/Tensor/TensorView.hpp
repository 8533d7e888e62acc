#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Resources/UseRecorder.hpp>
#include <Mila/Compute/Tensor/Elements.hpp>
#include <Mila/Compute/Tensor/Layout.hpp>
#include <Mila/Compute/Traits/MemoryResourceTraits.hpp>

#include <algorithm>

namespace Mila::Dnn::Compute {
namespace Detail {

// nvcc's host pass instantiates kernels too, so there only a call that is emitted may be an error.
#if defined(__CUDA_ARCH__)
template <class R> __device__ void guardAccess() {}
#elif defined(__CUDACC__)
[[MILA_COMPUTE_ERROR_IF_CALLED(
    "The host cannot access this resource's memory: copy it to a host-accessible resource first")]] void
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
/// Interop/Mdspan.hpp converts it to and from CCCL's `mdspan`, which GCC cannot export from a module.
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
        Detail::Layout<Shape<Rank>>{shape, strides}.check(sizeof(T));
        for (std::size_t axis = 0; axis != Rank; ++axis) {
            axes_[axis] = {shape[axis], strides[axis]};
        }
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
    [[nodiscard]] std::size_t spannedBytes() const noexcept { return bytesFor<T>(layout().span()); }

    /// Whether the elements are in row-major order with no gaps.
    [[nodiscard]] bool contiguous() const noexcept { return layout().contiguous(); }

    /// `count` positions of an axis, from `first` on. Throws `std::out_of_range`, also where that would split a byte.
    [[nodiscard]] TensorView slice(std::size_t axis, std::size_t first, std::size_t count) const {
        auto part = layout();
        const std::size_t offset = part.narrow(axis, first, count, elementBits<T>);
        // NOLINTNEXTLINE(bugprone-sizeof-expression): the offset is in bytes.
        return {data_ + offset / sizeof(T), part.shape, part.strides, owner_};
    }

    /// One position of an axis, without that axis. Throws as `slice` does.
    [[nodiscard]] auto select(std::size_t axis, std::size_t index) const
        requires(Rank > 0)
    {
        const TensorView part = slice(axis, index, 1);
        Shape<Rank - 1> sizes;
        Shape<Rank - 1> steps;
        for (std::size_t kept = 0; kept != Rank - 1; ++kept) {
            sizes[kept] = extent(kept < axis ? kept : kept + 1);
            steps[kept] = stride(kept < axis ? kept : kept + 1);
        }
        return TensorView<T, R, Rank - 1>(part.data(), sizes, steps, owner_);
    }

    /// The same elements, with two axes exchanged.
    [[nodiscard]] TensorView transposed(std::size_t first = 0, std::size_t second = 1) const {
        auto turned = layout();
        turned.exchange(first, second);
        return {data_, turned.shape, turned.strides, owner_};
    }

    /// The same contiguous elements in another shape, of any rank. Throws `std::invalid_argument`.
    template <std::size_t NewRank> [[nodiscard]] TensorView<T, R, NewRank> reshaped(const Shape<NewRank>& sizes) const {
        const TensorView<T, R, NewRank> result(data_, sizes, Detail::denseStrides(sizes), owner_);
        layout().checkReshapeTo(result.size());
        return result;
    }
    template <std::integral... Sizes> [[nodiscard]] auto reshaped(Sizes... sizes) const {
        return reshaped(Shape<sizeof...(Sizes)>(sizes...));
    }
    template <std::integral Size, std::size_t NewRank>
    [[nodiscard]] auto reshaped(const Size (&sizes)[NewRank]) const { // NOLINT(modernize-avoid-c-arrays): for braces.
        return reshaped(Shape<NewRank>(sizes));
    }

    /// For a range-for over memory that the host can access. Throws `std::invalid_argument` unless it is contiguous.
    [[nodiscard]] T* begin() const
        requires(IsHostMemoryResource<R> && !IsPacked<T>)
    {
        return contiguous() ? data_ : throw std::invalid_argument("only contiguous elements can be iterated over");
    }
    [[nodiscard]] T* end() const
        requires(IsHostMemoryResource<R> && !IsPacked<T>)
    {
        return begin() + size();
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

    [[nodiscard]] Detail::Layout<Shape<Rank>> layout() const noexcept { return {shape(), strides()}; }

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

/// The same, with its element type, rank and resource known at compile time.
template <class T>
concept IsStaticTensor =
    IsTensor<T> && requires(T& tensor) { typename std::remove_cvref_t<decltype(tensor.view())>::value_type; };

namespace Detail {

/// Gives an owner of elements the calls of its `view()`.
template <class Owner> class ViewCalls {
public:
    [[nodiscard]] auto data() { return own().data(); }
    [[nodiscard]] auto data() const { return own().data(); }
    [[nodiscard]] auto shape() const { return own().shape(); }
    [[nodiscard]] std::size_t size() const { return own().size(); }
    [[nodiscard]] std::size_t bytes() const { return own().bytes(); }

    // A view of a temporary would outlive its memory.
    [[nodiscard]] auto slice(std::size_t axis, std::size_t first, std::size_t count) & {
        return own().slice(axis, first, count);
    }
    [[nodiscard]] auto slice(std::size_t axis, std::size_t first, std::size_t count) const& {
        return own().slice(axis, first, count);
    }
    [[nodiscard]] auto select(std::size_t axis, std::size_t index) & { return own().select(axis, index); }
    [[nodiscard]] auto select(std::size_t axis, std::size_t index) const& { return own().select(axis, index); }
    template <class... Sizes> [[nodiscard]] auto reshaped(const Sizes&... sizes) & { return own().reshaped(sizes...); }
    template <class... Sizes> [[nodiscard]] auto reshaped(const Sizes&... sizes) const& {
        return own().reshaped(sizes...);
    }
    // NOLINTBEGIN(modernize-avoid-c-arrays): for braces.
    template <std::integral Size, std::size_t Rank> [[nodiscard]] auto reshaped(const Size (&sizes)[Rank]) & {
        return own().reshaped(sizes);
    }
    template <std::integral Size, std::size_t Rank> [[nodiscard]] auto reshaped(const Size (&sizes)[Rank]) const& {
        return own().reshaped(sizes);
    }
    template <std::integral Size, std::size_t Rank> void reshaped(const Size (&sizes)[Rank]) const&& = delete;
    // NOLINTEND(modernize-avoid-c-arrays)
    void slice(std::size_t axis, std::size_t first, std::size_t count) const&& = delete;
    void select(std::size_t axis, std::size_t index) const&& = delete;
    template <class... Sizes> void reshaped(const Sizes&... sizes) const&& = delete;

    template <class Self = Owner> [[nodiscard]] auto begin() -> decltype(std::declval<Self&>().view().begin()) {
        return own().begin();
    }
    template <class Self = Owner> [[nodiscard]] auto end() -> decltype(std::declval<Self&>().view().end()) {
        return own().end();
    }
    template <class Self = Owner>
    [[nodiscard]] auto begin() const -> decltype(std::declval<const Self&>().view().begin()) {
        return own().begin();
    }
    template <class Self = Owner> [[nodiscard]] auto end() const -> decltype(std::declval<const Self&>().view().end()) {
        return own().end();
    }

private:
    friend Owner;
    ViewCalls() = default;

    decltype(auto) own() { return static_cast<Owner&>(*this).view(); }
    [[nodiscard]] decltype(auto) own() const { return static_cast<const Owner&>(*this).view(); }
};

} // namespace Detail

} // namespace Mila::Dnn::Compute
