// Tensors to and from other frameworks, without a copy. Needs DLPack 1.1 or later.
#pragma once

#include <Mila/Compute/Interop/DLPackLayout.hpp>
#include <Mila/Compute/Resources/CudaPool.hpp>
#include <Mila/Compute/Tensor/TensorBuffer.hpp>

namespace Mila::Dnn::Compute {
namespace Detail {

template <class View> struct DLPackSizes : std::type_identity<std::array<std::int64_t, View::rank>> {};
template <> struct DLPackSizes<AnyView> : std::type_identity<std::vector<std::int64_t>> {};

template <class Owner, class View> struct Exported {
    Exported(std::shared_ptr<Owner> buffer, const View& view) : owner(std::move(buffer)) {
        if constexpr (std::same_as<View, AnyView>) {
            shape.resize(view.rank());
            strides.resize(view.rank());
        }
        std::ranges::copy(view.shape(), shape.begin());
        std::ranges::copy(view.strides(), strides.begin());
    }

    std::shared_ptr<Owner> owner;
    typename DLPackSizes<View>::type shape{};
    typename DLPackSizes<View>::type strides{};
    DLManagedTensorVersioned managed{};
};

template <class T, class R, std::size_t Rank> bool isReadOnly(const TensorView<T, R, Rank>& /*view*/) noexcept {
    return std::is_const_v<T>;
}
inline bool isReadOnly(const AnyView& view) noexcept { return view.readOnly(); }

/// The producer may reuse the memory at once, so queued work that can reach it must end first, as in `cudaFree`.
struct DLPackRelease {
    template <class Managed, class View> static DLPackRelease of(const Managed& managed, const View& view) noexcept {
        const auto giveBack = [](void* tensor) {
            if (auto* own = static_cast<Managed*>(tensor); own->deleter != nullptr) {
                own->deleter(own);
            }
        };
        return {giveBack,
                {memoryOf(view).start, view.spannedBytes()},
                memoryOf(view).onCuda() || managed.dl_tensor.device.device_type != kDLCPU};
    }

    void operator()(void* tensor) const noexcept {
        if (waits && (labelledCuda || CudaMemory::within(memory))) {
            awaitAllWork();
        }
        giveBack(tensor);
    }

    void (*giveBack)(void*) = nullptr;
    std::span<const std::byte> memory;
    bool labelledCuda = false;
    bool waits = true;
};

/// Its flags, once it is known to be a tensor of this major version.
template <class Managed> std::uint64_t flagsOfDLPack(const Managed* managed) {
    expectOfDLPack(managed != nullptr, "it is null");
    if constexpr (std::same_as<Managed, DLManagedTensorVersioned>) {
        expectOfDLPack(managed->version.major == DLPACK_MAJOR_VERSION, "it is of another major version");
        return managed->flags;
    } else {
        return 0;
    }
}

} // namespace Detail

/// Shares a buffer with a consumer. It lives until the consumer has called the deleter, on any thread,
/// and all work that was queued by then has ended. A const buffer is exported as read-only.
///
/// The consumer's stream waits for the work now queued on `producer`. With none for either, the host waits.
template <IsTensor Buffer>
[[nodiscard]] DLManagedTensorVersioned* toDLPack(std::shared_ptr<Buffer> buffer, const StreamRef& producer = {},
                                                 const StreamRef& consumer = {}) {
    const auto view = buffer->view();
    using View = std::remove_const_t<decltype(view)>;
    const Detail::Bytes memory = Detail::memoryOf(view);
    const DLDeviceType kind = Detail::dlpackDevice(memory.kind);
    const int device =
        memory.onCuda() ? Detail::handOver(memory, view.size() == 0, view.owner(), producer, consumer) : 0;
    auto exported = std::make_unique<Detail::Exported<Buffer, View>>(std::move(buffer), view);
    exported->managed = {{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
                         exported.get(),
                         [](DLManagedTensorVersioned* self) {
                             const bool onCuda = self->dl_tensor.device.device_type != kDLCPU;
                             delete static_cast<Detail::Exported<Buffer, View>*>(self->manager_ctx);
                             if (onCuda) {
                                 Detail::CudaPool::clearBacklogs();
                             }
                         },
                         std::is_const_v<Buffer> || Detail::isReadOnly(view) ? DLPACK_FLAG_BITMASK_READ_ONLY : 0,
                         {memory.start,
                          {kind, kind == kDLCUDA ? device : 0},
                          static_cast<std::int32_t>(exported->shape.size()),
                          Detail::dlpackTypeOf(view),
                          exported->shape.data(),
                          exported->strides.data(),
                          0}};
    return &exported.release()->managed;
}

/// Takes another framework's tensor over, whatever its element type, rank and memory, as `ImportedTensor` does. If it
/// throws `std::invalid_argument`, the tensor is still the caller's. It takes the forms from before and after
/// DLPack 1.0.
template <class Managed>
    requires std::same_as<Managed, DLManagedTensorVersioned> || std::same_as<Managed, DLManagedTensor>
[[nodiscard]] AnyTensor fromDLPack(Managed* tensor) {
    using Owner = std::unique_ptr<void, Detail::DLPackRelease>;
    const std::uint64_t flags = Detail::flagsOfDLPack(tensor);
    AnyView view = Detail::anyViewOfDLPack(tensor->dl_tensor, flags);
    auto storage =
        std::make_unique<Detail::StorageOf<Owner>>(std::in_place, tensor, Detail::DLPackRelease::of(*tensor, view));
    return {std::move(view), std::move(storage)};
}

/// Another framework's tensor. Ask its producer for it on the stream that you will use.
template <class T, class R, std::size_t Rank = 1>
class ImportedTensor : public Detail::ViewCalls<ImportedTensor<T, R, Rank>> {
public:
    /// Takes the tensor over. If it does not match `T`, `R` and `Rank`, this throws
    /// `std::invalid_argument`, and the tensor is still the caller's.
    explicit ImportedTensor(DLManagedTensorVersioned* tensor)
        : view_(viewOf(tensor)), owner_(tensor, Release::of(*tensor, view_)) {}

    /// The same for the form from before DLPack 1.0, which many producers still give.
    template <std::same_as<DLManagedTensor> Unversioned>
    explicit ImportedTensor(Unversioned* tensor) : view_(viewOf(tensor)), owner_(tensor, Release::of(*tensor, view_)) {}

    [[nodiscard]] const TensorView<T, R, Rank>& view() const noexcept { return view_; }

    /// Gives the tensor back at once, where the destructor waits for the device. Your work on it must have ended,
    /// or be on a stream that its owner orders the free after, as PyTorch does with the one that it was made on.
    void releaseWithoutWaiting() noexcept {
        view_ = {};
        owner_.get_deleter().waits = false;
        owner_.reset();
    }

private:
    using Release = Detail::DLPackRelease;

    template <class Managed> static TensorView<T, R, Rank> viewOf(const Managed* managed) {
        const std::uint64_t flags = Detail::flagsOfDLPack(managed);
        return Detail::viewOfDLPack<T, R, Rank>(managed->dl_tensor, flags);
    }

    TensorView<T, R, Rank> view_;
    std::unique_ptr<void, Release> owner_;
};

} // namespace Mila::Dnn::Compute
