// What a DLPack tensor's description means, as its producers really write it.
#pragma once

#include <Mila/Compute/Cuda/Pointers.hpp>
#include <Mila/Compute/Tensor/TensorView.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

#include <dlpack/dlpack.h>

#include <complex>

namespace Mila::Dnn::Compute {

/// An element's DLPack type code. Specialise it for a type of your own.
template <class T>
inline constexpr DLDataTypeCode dlpackCode = [] {
    static_assert(std::is_arithmetic_v<T>, "This element has no DLPack type: specialise dlpackCode for it");
    return std::same_as<T, bool> ? kDLBool : std::floating_point<T> ? kDLFloat : std::is_signed_v<T> ? kDLInt : kDLUInt;
}();
template <class T> inline constexpr DLDataTypeCode dlpackCode<std::complex<T>> = kDLComplex;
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

inline void expectOfDLPack(bool holds, const char* what) {
    if (!holds) {
        throw std::invalid_argument(std::string("this DLPack tensor cannot be imported: ") + what);
    }
}

/// Whether the memory may be used as `R`'s. PyTorch labels pinned memory as the CPU's, and managed as the device's.
template <class R> bool isMemoryOf(const DLTensor& tensor, bool empty) {
    const DLDeviceType label = tensor.device.device_type;
    const auto reallyIs = [&](CudaMemory::Kind kind) {
        const auto memory = CudaMemory::within({static_cast<const std::byte*>(tensor.data), empty ? 0U : 1U});
        return empty || (memory && memory->kind == kind);
    };
    if constexpr (placeOf<R>() == Place::pageable) {
        return label == kDLCPU || label == kDLCUDAHost;
    } else if constexpr (placeOf<R>() == Place::pinned) {
        return label == kDLCUDAHost || (label == kDLCPU && reallyIs(CudaMemory::Kind::pinned));
    } else if constexpr (placeOf<R>() == Place::managed) {
        return label == kDLCUDAManaged ||
               ((label == kDLCUDA || label == kDLCPU) && reallyIs(CudaMemory::Kind::managed));
    } else {
        return label == dlpackDevice<R>() || label == kDLCUDAManaged;
    }
}

template <class T, class R, std::size_t Rank>
TensorView<T, R, Rank> viewOfDLPack(const DLTensor& tensor, std::uint64_t flags) {
    // CuPy divides a negative stride in bytes as if it had no sign, which leaves a huge one.
    constexpr std::int64_t largestStride = std::int64_t{1} << 56;
    const bool padded = IsPacked<T> && (flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) != 0;
    const bool inPairs = IsPacked<T> && Rank != 0 && tensor.dtype.lanes == 2; // Sizes and strides count bytes.
    expectOfDLPack(tensor.dtype.code == dlpackCode<std::remove_const_t<T>> && tensor.dtype.bits == elementBits<T> &&
                       (tensor.dtype.lanes == 1 || inPairs) && !padded,
                   "its element type differs");
    expectOfDLPack(std::cmp_equal(tensor.ndim, Rank), "its rank differs");
    expectOfDLPack(Rank == 0 || tensor.shape != nullptr, "it has no shape");
    expectOfDLPack(std::is_const_v<T> || (flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0,
                   "it is read-only, so its elements must be const");
    const std::span sizes(tensor.shape, Rank);
    expectOfDLPack(std::ranges::none_of(sizes, [](std::int64_t size) { return size < 0; }), "a size is negative");
    const bool empty = std::ranges::find(sizes, 0) != sizes.end();
    expectOfDLPack(empty || tensor.data != nullptr, "it has elements but no memory");
    CudaMemory::joinOthers();
    expectOfDLPack(isMemoryOf<R>(tensor, empty), "it is in another kind of memory");

    Shape<Rank> shape;
    std::ranges::copy(sizes, shape.begin());
    Shape<Rank> strides = denseStrides(shape);
    for (std::size_t axis = 0; axis != Rank && tensor.strides != nullptr; ++axis) {
        const bool forwards = tensor.strides[axis] >= 0 && tensor.strides[axis] < largestStride;
        expectOfDLPack(forwards || empty || shape[axis] == 1, "a stride is negative"); // Nothing steps along those.
        strides[axis] = forwards ? static_cast<std::size_t>(tensor.strides[axis]) : strides[axis];
    }
    if (inPairs) {
        expectOfDLPack(empty || shape.back() == 1 || strides.back() == 1, "its pairs of elements are not contiguous");
        std::ranges::for_each(strides, [](std::size_t& stride) { stride = checkedOffset(stride, 2); });
        shape.back() = checkedOffset(shape.back(), 2);
        strides.back() = 1;
    }
    const Address start = tensor.data != nullptr ? toAddress(tensor.data) + tensor.byte_offset : 0;
    expectOfDLPack(empty || start % alignof(T) == 0, "its elements are not aligned");
    return {static_cast<T*>(toPointer(start)),
            shape,
            strides,
            {{.device = tensor.device.device_type == kDLCUDA ? tensor.device.device_id : -1}}};
}

} // namespace Detail
} // namespace Mila::Dnn::Compute
