// What a DLPack tensor's description means, as its producers really write it.
#pragma once

#include <Mila/Compute/Cuda/Pointers.hpp>
#include <Mila/Compute/Tensor/Copy.hpp>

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
template <> inline constexpr DLDataTypeCode dlpackCode<Fp8E8M0> = kDLFloat8_e8m0fnu;
template <> inline constexpr DLDataTypeCode dlpackCode<Fp4E2M1> = kDLFloat4_e2m1fn;
template <> inline constexpr DLDataTypeCode dlpackCode<Int4> = kDLInt;
template <> inline constexpr DLDataTypeCode dlpackCode<UInt4> = kDLUInt;

namespace Detail {

/// Throws `std::invalid_argument` for foreign memory.
constexpr DLDeviceType dlpackDevice(MemoryKind kind) {
    return kind != MemoryKind::foreign
               ? std::array{kDLCPU, kDLCUDAHost, kDLCUDAManaged, kDLCUDA}.at(static_cast<std::size_t>(kind))
               : throw std::invalid_argument("DLPack cannot describe this resource's memory");
}

template <class T> constexpr DLDataType dlpackType() noexcept { return {dlpackCode<T>, elementBits<T>, 1}; }

template <class T, class R, std::size_t Rank> DLDataType dlpackTypeOf(const TensorView<T, R, Rank>& /*view*/) noexcept {
    static_assert(memoryKindOf<R> != MemoryKind::foreign, "DLPack cannot describe this resource's memory");
    return dlpackType<std::remove_const_t<T>>();
}

inline DLDataType dlpackTypeOf(const AnyView& view) noexcept {
    DLDataType type{};
    withElementType(view.type(), [&type]<class T>(std::type_identity<T>) { type = dlpackType<T>(); });
    return type;
}

inline void expectOfDLPack(bool holds, const char* what) {
    if (!holds) {
        throw std::invalid_argument(std::string("this DLPack tensor cannot be imported: ") + what);
    }
}

/// Whether the memory may be used as that kind. PyTorch labels pinned memory as the CPU's, and managed as the device's.
inline bool isMemoryOf(MemoryKind kind, const DLTensor& tensor, bool empty) {
    const DLDeviceType label = tensor.device.device_type;
    const auto reallyIs = [&](CudaMemory::Kind wanted) {
        const auto memory = CudaMemory::within({static_cast<const std::byte*>(tensor.data), empty ? 0U : 1U});
        return empty || (memory && memory->kind == wanted);
    };
    return label == dlpackDevice(kind) ||
           (kind == MemoryKind::cpu       ? label == kDLCUDAHost
            : kind == MemoryKind::pinned  ? label == kDLCPU && reallyIs(CudaMemory::Kind::pinned)
            : kind == MemoryKind::managed ? (label == kDLCUDA || label == kDLCPU) && reallyIs(CudaMemory::Kind::managed)
                                          : label == kDLCUDAManaged);
}

/// Checks a tensor that is to be used as elements of that type, in that kind of memory. `layout` must have its rank,
/// and gets its sizes. Returns the first element's address.
template <class Sizes>
void* readDLPack(const DLTensor& tensor, std::uint64_t flags, DLDataType type, std::size_t alignment, MemoryKind kind,
                 Layout<Sizes>& layout) {
    auto& [shape, strides] = layout;
    const std::size_t rank = shape.size();
    const bool packed = type.bits < CHAR_BIT;
    // CuPy divides a negative stride in bytes as if it had no sign, which leaves a huge one.
    constexpr std::int64_t largestStride = std::int64_t{1} << 56;
    const bool padded = packed && (flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) != 0;
    const bool inPairs = packed && rank != 0 && tensor.dtype.lanes == 2; // Sizes and strides count bytes.
    expectOfDLPack(tensor.dtype.code == type.code && tensor.dtype.bits == type.bits &&
                       (tensor.dtype.lanes == 1 || inPairs) && !padded,
                   "its element type differs");
    expectOfDLPack(std::cmp_equal(tensor.ndim, rank), "its rank differs");
    expectOfDLPack(rank == 0 || tensor.shape != nullptr, "it has no shape");
    const std::span sizes(tensor.shape, rank);
    expectOfDLPack(std::ranges::none_of(sizes, [](std::int64_t size) { return size < 0; }), "a size is negative");
    const bool empty = std::ranges::find(sizes, 0) != sizes.end();
    expectOfDLPack(empty || tensor.data != nullptr, "it has elements but no memory");
    CudaMemory::joinOthers();
    expectOfDLPack(isMemoryOf(kind, tensor, empty), "it is in another kind of memory");

    std::ranges::copy(sizes, shape.begin());
    strides = denseStrides(shape);
    for (std::size_t axis = 0; axis != rank && tensor.strides != nullptr; ++axis) {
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
    expectOfDLPack(empty || start % alignment == 0, "its elements are not aligned");
    return toPointer(start);
}

inline ViewOwner ownerOfDLPack(const DLTensor& tensor) noexcept {
    return {{.device = tensor.device.device_type == kDLCUDA ? tensor.device.device_id : -1}};
}

template <class T, class R, std::size_t Rank>
TensorView<T, R, Rank> viewOfDLPack(const DLTensor& tensor, std::uint64_t flags) {
    static_assert(memoryKindOf<R> != MemoryKind::foreign, "DLPack cannot describe this resource's memory");
    Layout<Shape<Rank>> layout;
    void* start = readDLPack(tensor, flags, dlpackType<std::remove_const_t<T>>(), alignof(T), memoryKindOf<R>, layout);
    expectOfDLPack(std::is_const_v<T> || (flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0,
                   "it is read-only, so its elements must be const");
    return {static_cast<T*>(start), layout.shape, layout.strides, ownerOfDLPack(tensor)};
}

inline AnyView anyViewOfDLPack(const DLTensor& tensor, std::uint64_t flags) {
    constexpr int mostAxes = 64;
    ElementType type{};
    expectOfDLPack(findElementType([&]<class T>(std::type_identity<T>, const ElementInfo& info) {
                       return type = info.type,
                              tensor.dtype.code == dlpackCode<T> && tensor.dtype.bits == elementBits<T>;
                   }),
                   "its elements have no ElementType");
    const std::array kinds{MemoryKind::cpu, MemoryKind::pinned, MemoryKind::managed, MemoryKind::device};
    const auto kind = std::ranges::find(kinds, tensor.device.device_type, dlpackDevice);
    expectOfDLPack(kind != kinds.end(), "its memory is neither the host's nor CUDA's");
    expectOfDLPack(tensor.ndim >= 0 && tensor.ndim <= mostAxes, "its rank is not from 0 to 64");
    Layout<AnyShape> layout;
    layout.shape.resize(static_cast<std::size_t>(tensor.ndim));
    void* start =
        readDLPack(tensor, flags, {tensor.dtype.code, tensor.dtype.bits, 1}, bytesOfElements(type, 1), *kind, layout);
    const AnyView view(start, type, *kind, layout.shape, layout.strides, ownerOfDLPack(tensor));
    return (flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0 ? view.asReadOnly() : view;
}

} // namespace Detail
} // namespace Mila::Dnn::Compute
