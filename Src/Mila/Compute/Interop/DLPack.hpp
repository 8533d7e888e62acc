// Tensors to and from other frameworks, without a copy. Needs DLPack 1.1 or later.
#pragma once

#include <Mila/Compute/Interop/DLPackLayout.hpp>
#include <Mila/Compute/Resources/CudaPool.hpp>
#include <Mila/Compute/Tensor/TensorBuffer.hpp>

namespace Mila::Dnn::Compute {
namespace Detail {

template <class Owner, std::size_t Rank> struct Exported {
    std::shared_ptr<Owner> owner;
    std::array<std::int64_t, Rank> shape{};
    std::array<std::int64_t, Rank> strides{};
    DLManagedTensorVersioned managed{};
};

} // namespace Detail

/// Shares a buffer with a consumer. It lives until the consumer has called the deleter, on any thread,
/// and all work that was queued by then has ended. A const buffer is exported as read-only.
///
/// The consumer's stream waits for the work now queued on `producer`. With none for either, the host waits.
template <IsTensor Buffer>
[[nodiscard]] DLManagedTensorVersioned* toDLPack(std::shared_ptr<Buffer> buffer, const StreamRef& producer = {},
                                                 const StreamRef& consumer = {}) {
    const auto view = buffer->view();
    using View = decltype(view);
    using T = typename View::value_type;
    using R = typename View::Resource;
    int device = 0;
    if constexpr (Detail::onCuda<R>) {
        const ViewOwner& owner = view.owner();
        if constexpr (Detail::placeOf<R>() != Detail::Place::device) {
            device = Detail::deviceOfStream(producer); // Whose default stream is meant.
        } else if (view.size() != 0) {
            device = Detail::deviceOf(view.data());
        } else {
            device = owner.recorder.device >= 0 ? owner.recorder.device : Detail::deviceOfStream(producer);
        }
        owner.recorder(owner.block, {});
        if (producer.usable() && consumer.usable()) {
            Detail::orderStreams(producer, consumer, device);
        } else {
            Detail::synchronize(producer, device);
        }
    }
    auto exported = std::make_unique<Detail::Exported<Buffer, View::rank>>();
    exported->owner = std::move(buffer);
    std::ranges::copy(view.shape(), exported->shape.begin());
    std::ranges::copy(view.strides(), exported->strides.begin());
    constexpr DLDeviceType kind = Detail::dlpackDevice<R>();
    exported->managed = {{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
                         exported.get(),
                         [](DLManagedTensorVersioned* self) {
                             delete static_cast<Detail::Exported<Buffer, View::rank>*>(self->manager_ctx);
                             if constexpr (Detail::onCuda<R>) {
                                 Detail::CudaPool::clearBacklogs();
                             }
                         },
                         std::is_const_v<Buffer> || std::is_const_v<std::remove_pointer_t<decltype(view.data())>>
                             ? DLPACK_FLAG_BITMASK_READ_ONLY
                             : 0,
                         {Detail::startOf(view),
                          {kind, kind == kDLCUDA ? device : 0},
                          View::rank,
                          {dlpackCode<T>, elementBits<T>, 1},
                          exported->shape.data(),
                          exported->strides.data(),
                          0}};
    return &exported.release()->managed;
}

/// Another framework's tensor. Ask its producer for it on the stream that you will use.
template <class T, class R, std::size_t Rank = 1> class ImportedTensor {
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
    /// The producer may reuse the memory at once, so queued work that can reach it must end first, as in `cudaFree`.
    struct Release {
        template <class Managed>
        static Release of(const Managed& managed, const TensorView<T, R, Rank>& view) noexcept {
            const auto giveBack = [](void* tensor) {
                if (auto* own = static_cast<Managed*>(tensor); own->deleter != nullptr) {
                    own->deleter(own);
                }
            };
            return {giveBack,
                    {Detail::startOf(view), view.spannedBytes()},
                    Detail::onCuda<R> || managed.dl_tensor.device.device_type != kDLCPU};
        }

        void operator()(void* tensor) const noexcept {
            if (waits && (labelledCuda || Detail::CudaMemory::within(memory))) {
                Detail::awaitAllWork();
            }
            giveBack(tensor);
        }

        void (*giveBack)(void*);
        std::span<const std::byte> memory;
        bool labelledCuda;
        bool waits = true;
    };

    template <class Managed> static TensorView<T, R, Rank> viewOf(const Managed* managed) {
        Detail::expectOfDLPack(managed != nullptr, "it is null");
        std::uint64_t flags = 0;
        if constexpr (std::same_as<Managed, DLManagedTensorVersioned>) {
            Detail::expectOfDLPack(managed->version.major == DLPACK_MAJOR_VERSION, "it is of another major version");
            flags = managed->flags;
        }
        return Detail::viewOfDLPack<T, R, Rank>(managed->dl_tensor, flags);
    }

    TensorView<T, R, Rank> view_;
    std::unique_ptr<void, Release> owner_;
};

} // namespace Mila::Dnn::Compute
