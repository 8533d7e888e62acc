#pragma once

#include <Mila/Compute/Resources/ResourceRef.hpp>
#include <Mila/Compute/Tensor/TensorView.hpp>

#include <algorithm>
#include <optional>

namespace Mila::Dnn::Compute {
namespace Detail {

/// A `Stream`, a `StreamRef` or a raw handle.
template <class T>
concept IsStream = std::convertible_to<const T&, StreamRef> && !std::is_null_pointer_v<T>;

/// Owns a block, and frees it on the stream that it was made on.
template <class R> class Allocation {
public:
    Allocation() = default;

    /// With a `capacity`, the block can be extended up to that.
    Allocation(const ResourceRef<R>& resource, const StreamRef& stream, std::size_t bytes, std::size_t alignment,
               std::size_t capacity = 0)
        : resource_(resource.on(stream)), stream_(stream.lasting()),
          bytes_(resource_->canExtend() ? bytes : std::max(bytes, capacity)),
          alignment_(std::max<std::size_t>(alignment, CheckedTraits<R>::preferred_alignment)) {
        if constexpr (extensible) {
            if (capacity > bytes_) {
                pointer_ = resource_->get().allocateExtensible(bytes, capacity, stream);
                inPlace_ = true;
                return;
            }
        }
        pointer_ = bytes_ != 0 ? resource_->allocate(bytes_, alignment_, stream) : nullptr;
    }

    Allocation(Allocation&& other) noexcept { swap(other); }

    Allocation& operator=(Allocation other) noexcept {
        swap(other);
        return *this;
    }

    ~Allocation() {
        if (pointer_ != nullptr && resource_) {
            resource_->deallocate(pointer_, bytes_, alignment_, stream_);
        }
    }

    /// Does nothing for a block that was taken whole.
    void resize(std::size_t bytes) {
        if constexpr (extensible) {
            if (!inPlace_ || !resource_) {
                return;
            }
            if (bytes > bytes_) {
                resource_->get().extend(pointer_, bytes_, bytes);
                bytes_ = bytes;
            } else if constexpr (requires(R& resource) { resource.shrink(pointer_, bytes, bytes); }) {
                resource_->get().shrink(pointer_, bytes_, bytes);
                bytes_ = bytes;
            }
        }
    }

    void recordUse(const StreamRef& stream) const {
        if (pointer_ != nullptr && resource_) {
            resource_->recordUse(pointer_, stream);
        }
    }

    [[nodiscard]] void* get() const noexcept { return pointer_; }
    [[nodiscard]] ViewOwner owner() const noexcept {
        return {resource_ ? resource_->useRecorder() : UseRecorder(), pointer_};
    }

    /// The block's start, as row-major elements.
    template <class T, std::size_t Rank>
    [[nodiscard]] TensorView<T, MemoryOf<R>, Rank> view(const Shape<Rank>& shape) const {
        return {static_cast<T*>(pointer_), shape, denseStrides(shape), owner()};
    }

private:
    static constexpr bool extensible = requires(R& resource) { resource.allocateExtensible(1, 1, StreamRef()); };

    void swap(Allocation& other) noexcept {
        std::swap(resource_, other.resource_);
        std::swap(stream_, other.stream_);
        std::swap(pointer_, other.pointer_);
        std::swap(bytes_, other.bytes_);
        std::swap(alignment_, other.alignment_);
        std::swap(inPlace_, other.inPlace_);
    }

    std::optional<ResourceRef<R>> resource_;
    StreamRef stream_;
    void* pointer_ = nullptr;
    std::size_t bytes_ = 0;
    std::size_t alignment_ = 0;
    bool inPlace_ = false; ///< It can change its size.
};

/// Throws `std::length_error` if the size cannot be represented.
template <class T, std::size_t Rank> std::size_t bytesOfShape(const Shape<Rank>& shape) {
    std::size_t count = 1;
    for (const std::size_t size : shape) {
        count = checkedOffset(count, size);
    }
    checkedOffset(count, sizeof(T));
    return bytesFor<T>(count);
}

} // namespace Detail

/// Owns row-major elements in `R`'s memory. They are uninitialised: `fill` sets them.
template <class T, class R, std::size_t Rank = 1>
class TensorBuffer : public Detail::ViewCalls<TensorBuffer<T, R, Rank>> {
public:
    using value_type = T;
    using View = TensorView<T, MemoryOf<R>, Rank>;
    using ConstView = TensorView<const T, MemoryOf<R>, Rank>;

    TensorBuffer() = default;

    /// The memory is for work on `stream`, and is freed after the work on it; the buffer may outlive
    /// it. Throws `std::length_error`, before it allocates, if the size cannot be represented.
    explicit TensorBuffer(const Shape<Rank>& shape, const ResourceRef<R>& resource = {}, const StreamRef& stream = {})
        : allocation_(resource, stream, Detail::bytesOfShape<T>(shape), alignof(T)),
          view_(allocation_.template view<T>(shape)) {}

    /// In the default resource, on the stream's device.
    template <Detail::IsStream Queue>
    TensorBuffer(const Shape<Rank>& shape, const Queue& stream) : TensorBuffer(shape, {}, stream) {}

    TensorBuffer(TensorBuffer&& other) noexcept
        : allocation_(std::move(other.allocation_)), view_(std::exchange(other.view_, {})) {}

    TensorBuffer& operator=(TensorBuffer other) noexcept {
        std::swap(allocation_, other.allocation_);
        std::swap(view_, other.view_);
        return *this;
    }

    ~TensorBuffer() = default;

    [[nodiscard]] const View& view() noexcept { return view_; }
    [[nodiscard]] ConstView view() const noexcept { return view_; }

    /// An element. It compiles only for memory that the host can access.
    template <std::integral... Indices> decltype(auto) operator()(Indices... indices) { return view_(indices...); }
    template <std::integral... Indices> decltype(auto) operator()(Indices... indices) const {
        return view()(indices...);
    }

    [[nodiscard]] T* data() noexcept { return view_.data(); }
    [[nodiscard]] const T* data() const noexcept { return view_.data(); }
    [[nodiscard]] Shape<Rank> shape() const noexcept { return view_.shape(); }
    [[nodiscard]] std::size_t size() const noexcept { return view_.size(); }
    [[nodiscard]] std::size_t bytes() const noexcept { return view_.bytes(); }

    /// Marks the buffer as used by your own kernels on another stream.
    void recordUse(const StreamRef& stream) const { allocation_.recordUse(stream); }

private:
    Detail::Allocation<R> allocation_;
    View view_;
};

} // namespace Mila::Dnn::Compute
