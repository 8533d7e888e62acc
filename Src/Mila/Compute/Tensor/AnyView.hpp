#pragma once

#include <Mila/Compute/Resources/CpuMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaManagedMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaPinnedMemoryResource.hpp>
#include <Mila/Compute/Resources/DryRunMemoryResource.hpp>
#include <Mila/Compute/Tensor/ElementType.hpp>
#include <Mila/Compute/Tensor/MemoryKind.hpp>
#include <Mila/Compute/Tensor/TensorView.hpp>

namespace Mila::Dnn::Compute {

namespace Detail {

/// A dry run's memory is addresses alone.
inline bool isDryRun(Bytes memory) noexcept { return memory.foreign == &foreignCallsOf<DryRunMemoryResource>; }

} // namespace Detail

/// A view whose element type, rank and kind of memory are chosen at run time. It owns nothing, and is for the host:
/// kernels take the `TensorView` that `as` or `visit` gives.
class AnyView {
public:
    /// No elements.
    AnyView() : AnyView(Detail::Bytes(), ElementType::float32, {{0}, {1}}, {}, false) {}

    /// Elements in memory that another owns; row-major, if no strides are given. A const pointer makes it read-only.
    /// Throws `std::length_error` for a size that cannot be represented, and else `std::invalid_argument`.
    template <class T>
    AnyView(T* data, ElementType type, MemoryKind kind, const AnyShape& shape, const AnyShape& strides = {},
            const ViewOwner& owner = {})
        : AnyView(memoryAt(data, kind), type, {shape, strides.empty() ? Detail::denseStrides(shape) : strides}, owner,
                  std::is_const_v<T>) {}

    /// The elements of a static view or a buffer. A temporary buffer is refused, since the view would outlive it.
    template <IsStaticTensor Tensor>
        requires std::is_lvalue_reference_v<Tensor> || std::is_trivially_copyable_v<Tensor>
    AnyView(Tensor&& tensor) : AnyView(of(tensor.view())) {} // NOLINT(bugprone-forwarding-reference-overload)

    /// For the library's own use.
    AnyView(Detail::Bytes memory, ElementType type, Detail::Layout<AnyShape> layout, const ViewOwner& owner,
            bool readOnly);

    [[nodiscard]] ElementType type() const noexcept { return type_; }
    [[nodiscard]] MemoryKind kind() const noexcept { return memory_.kind; }
    [[nodiscard]] std::size_t rank() const noexcept { return layout_.shape.size(); }
    [[nodiscard]] bool readOnly() const noexcept { return readOnly_; }

    /// These are as `TensorView`'s. Do not write through the `data()` of a read-only view.
    [[nodiscard]] void* data() const noexcept { return memory_.start; }
    [[nodiscard]] const ViewOwner& owner() const noexcept { return owner_; }
    [[nodiscard]] const AnyShape& shape() const noexcept { return layout_.shape; }
    [[nodiscard]] const AnyShape& strides() const noexcept { return layout_.strides; }
    [[nodiscard]] std::size_t extent(std::size_t axis) const { return shape().at(axis); }
    [[nodiscard]] std::size_t stride(std::size_t axis) const { return strides().at(axis); }
    [[nodiscard]] std::size_t size() const noexcept { return layout_.size(); }
    [[nodiscard]] std::size_t bytes() const { return Detail::bytesOfElements(type_, size()); }
    [[nodiscard]] std::size_t spannedBytes() const { return Detail::bytesOfElements(type_, layout_.span()); }
    [[nodiscard]] bool contiguous() const noexcept { return layout_.contiguous(); }
    [[nodiscard]] AnyView slice(std::size_t axis, std::size_t first, std::size_t count) const;
    [[nodiscard]] AnyView select(std::size_t axis, std::size_t index) const;
    [[nodiscard]] AnyView transposed(std::size_t first = 0, std::size_t second = 1) const;
    [[nodiscard]] AnyView reshaped(const AnyShape& sizes) const;
    template <std::integral... Sizes> [[nodiscard]] AnyView reshaped(Sizes... sizes) const {
        return reshaped(AnyShape(sizes...));
    }

    /// The same elements, read-only.
    [[nodiscard]] AnyView asReadOnly() const { return {memory_, type_, layout_, owner_, true}; }

    /// Whether `as` would succeed.
    template <class T, class R, std::size_t Rank = 1> [[nodiscard]] bool is() const noexcept {
        return type_ == elementTypeOf<T> && rank() == Rank && holds<MemoryOf<R>>() &&
               (std::is_const_v<T> || !readOnly_);
    }

    /// The static view. Throws `std::invalid_argument`, which says what differs. If it is read-only, `T` must be const.
    template <class T, class R, std::size_t Rank = 1> [[nodiscard]] TensorView<T, MemoryOf<R>, Rank> as() const {
        if (!is<T, R, Rank>()) {
            refuseAs(elementTypeOf<T>, memoryKindOf<R>, Rank, !std::is_const_v<T>);
        }
        return {static_cast<T*>(data()), shape(), strides(), owner_};
    }

    /// Calls `visitor` with the static view, whose elements are const. It is compiled for each element type and
    /// built-in resource that the visitor's parameter and constraints take, and for each of `Ranks`: by default, 0
    /// to 4. Throws `std::invalid_argument` if this view is none of those.
    template <std::size_t... Ranks, class Visitor> void visit(Visitor&& visitor) const {
        visitAs<true, Ranks...>(visitor);
    }

    /// The same with elements that may be written. It throws for a read-only view too.
    template <std::size_t... Ranks, class Visitor> void visitToWrite(Visitor&& visitor) const {
        visitAs<false, Ranks...>(visitor);
    }

    /// So that calls take views and tensors alike.
    [[nodiscard]] const AnyView& view() const noexcept { return *this; }

    /// For the library's own use.
    [[nodiscard]] Detail::Bytes memory() const noexcept { return memory_; }

private:
    template <class T, class R, std::size_t Rank> static AnyView of(const TensorView<T, R, Rank>& view) {
        return {Detail::Bytes::of<R>(view.data()),
                elementTypeOf<T>,
                {view.shape(), view.strides()},
                view.owner(),
                std::is_const_v<T>};
    }

    static Detail::Bytes memoryAt(const void* data, MemoryKind kind);

    template <class R> [[nodiscard]] bool holds() const noexcept {
        const auto wanted = Detail::Bytes::of<R>(nullptr);
        return kind() == wanted.kind && memory_.foreign == wanted.foreign;
    }

    template <bool Const, std::size_t... Ranks, class Visitor> void visitAs(Visitor& visitor) const {
        if constexpr (sizeof...(Ranks) == 0) {
            visitAs<Const, 0, 1, 2, 3, 4>(visitor);
        } else if (!Detail::findElementType([&]<class T>(std::type_identity<T>, const Detail::ElementInfo& info) {
                       return info.type == type_ &&
                              visitRanks<std::conditional_t<Const, const T, T>, Ranks...>(visitor);
                   })) {
            refuseVisit(!Const);
        }
    }

    template <class T, std::size_t... Ranks, class Visitor> bool visitRanks(Visitor& visitor) const {
        return (visitKinds<T, Ranks, CpuMemoryResource, CudaDeviceMemoryResource, CudaPinnedMemoryResource,
                           CudaManagedMemoryResource, DryRunMemoryResource>(visitor) ||
                ...);
    }

    template <class T, std::size_t Rank, class... Resources, class Visitor> bool visitKinds(Visitor& visitor) const {
        return (visitIf<T, Resources, Rank>(visitor) || ...);
    }

    template <class T, class R, std::size_t Rank, class Visitor> bool visitIf([[maybe_unused]] Visitor& visitor) const {
        if constexpr (std::is_invocable_v<Visitor&, TensorView<T, R, Rank>>) {
            if (is<T, R, Rank>()) {
                visitor(as<T, R, Rank>());
                return true;
            }
        }
        return false;
    }

    [[noreturn]] void refuseAs(ElementType wantedType, MemoryKind wantedKind, std::size_t wantedRank,
                               bool writes) const;
    [[noreturn]] void refuseVisit(bool writes) const;

    Detail::Bytes memory_;
    ElementType type_;
    bool readOnly_;
    Detail::Layout<AnyShape> layout_;
    ViewOwner owner_;
};

} // namespace Mila::Dnn::Compute
