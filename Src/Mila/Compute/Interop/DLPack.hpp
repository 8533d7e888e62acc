// Tensors to and from other frameworks, without a copy. Needs DLPack 1.1 or later.
#pragma once

#include <Mila/Compute/Tensor/TensorBuffer.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

#include <dlpack/dlpack.h>

namespace Mila::Dnn::Compute {

/// An element's DLPack type code. Specialise it for a type of your own.
template <class T>
inline constexpr DLDataTypeCode dlpackCode = [] {
    static_assert(std::is_arithmetic_v<T>, "This element has no DLPack type: specialise dlpackCode for it");
    return std::same_as<T, bool> ? kDLBool : std::floating_point<T> ? kDLFloat : std::is_signed_v<T> ? kDLInt : kDLUInt;
}();
template <> inline constexpr DLDataTypeCode dlpackCode<Half> = kDLFloat;
template <> inline constexpr DLDataTypeCode dlpackCode<BFloat16> = kDLBfloat;
template <> inline constexpr DLDataTypeCode dlpackCode<Fp8E4M3> = kDLFloat8_e4m3fn;
template <> inline constexpr DLDataTypeCode dlpackCode<Fp8E5M2> = kDLFloat8_e5m2;
template <> inline constexpr DLDataTypeCode dlpackCode<Fp4E2M1> = kDLFloat4_e2m1fn;
template <> inline constexpr DLDataTypeCode dlpackCode<Int4> = kDLInt;
template <> inline constexpr DLDataTypeCode dlpackCode<UInt4> = kDLUInt;

namespace Detail {

template <class R> consteval DLDeviceType dlpackDevice() {
    static_assert(placeOf<R>() != Place::foreign, "DLPack cannot describe this resource's memory");
    return std::array{kDLCPU, kDLCUDAHost, kDLCUDAManaged, kDLCUDA, kDLExtDev}[static_cast<std::size_t>(placeOf<R>())];
}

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
        device = view.size() != 0 ? Detail::deviceOf(view.data()) : 0;
        view.owner().use({});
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
                         },
                         std::is_const_v<Buffer> ? DLPACK_FLAG_BITMASK_READ_ONLY : 0,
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
    explicit ImportedTensor(DLManagedTensorVersioned* tensor) : view_(viewOf(tensor)), tensor_(tensor) {}

    [[nodiscard]] const TensorView<T, R, Rank>& view() const noexcept { return view_; }

    /// Gives the tensor back at once, where the destructor waits for the device. Your work on it must have ended,
    /// or be on a stream that its owner orders the free after, as PyTorch does with the one that it was made on.
    void releaseWithoutWaiting() noexcept {
        view_ = {};
        giveBack(tensor_.release());
    }

private:
    static void giveBack(DLManagedTensorVersioned* tensor) noexcept {
        if (tensor != nullptr && tensor->deleter != nullptr) {
            tensor->deleter(tensor);
        }
    }

    /// The producer may reuse the memory at once, so queued work must end first, as in `cudaFree`.
    struct Release {
        void operator()(DLManagedTensorVersioned* tensor) const noexcept {
            if constexpr (Detail::onCuda<R>) {
                Detail::awaitAllWork();
            }
            giveBack(tensor);
        }
    };

    static void expect(bool holds, const char* what) {
        if (!holds) {
            throw std::invalid_argument(std::string("this DLPack tensor cannot be imported: ") + what);
        }
    }

    static TensorView<T, R, Rank> viewOf(const DLManagedTensorVersioned* managed) {
        expect(managed != nullptr, "it is null");
        expect(managed->version.major == DLPACK_MAJOR_VERSION, "it is of another major version");
        const DLTensor& tensor = managed->dl_tensor;
        const bool padded = IsPacked<T> && (managed->flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) != 0;
        expect(tensor.dtype.code == dlpackCode<std::remove_const_t<T>> && tensor.dtype.bits == elementBits<T> &&
                   tensor.dtype.lanes == 1 && !padded,
               "its element type differs");
        expect(tensor.device.device_type == Detail::dlpackDevice<R>(), "it is in another kind of memory");
        expect(std::cmp_equal(tensor.ndim, Rank), "its rank differs");
        expect(std::is_const_v<T> || (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0,
               "it is read-only, so its elements must be const");
        const auto sizesOf = [](const std::int64_t* values) {
            Shape<Rank> sizes;
            expect(std::none_of(values, values + Rank, [](std::int64_t value) { return value < 0; }),
                   "a size or a stride is negative");
            std::copy_n(values, Rank, sizes.begin());
            return sizes;
        };
        const Shape<Rank> shape = sizesOf(tensor.shape);
        return {reinterpret_cast<T*>(static_cast<std::byte*>(tensor.data) + tensor.byte_offset), shape,
                tensor.strides != nullptr ? sizesOf(tensor.strides) : Detail::denseStrides(shape)};
    }

    TensorView<T, R, Rank> view_;
    std::unique_ptr<DLManagedTensorVersioned, Release> tensor_;
};

} // namespace Mila::Dnn::Compute
