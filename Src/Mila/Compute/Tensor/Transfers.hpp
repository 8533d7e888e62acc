// The moves of bytes that `copy`, `fill`, loading and saving choose among.
#pragma once

#include <Mila/Compute/Tensor/CopyPlan.hpp>
#include <Mila/Compute/Tensor/ElementType.hpp>
#include <Mila/Compute/Tensor/MemoryKind.hpp>

#include <memory>

namespace Mila::Dnn::Compute::Detail {

inline constexpr std::size_t relayBytes = 4 * mebibyte;

// NOLINTNEXTLINE(modernize-avoid-c-arrays)
inline auto hostTemporary(std::size_t bytes) { return std::make_unique_for_overwrite<std::byte[]>(bytes); }

// Transfers.cpp: in any memory.

/// Call it before work on the stream touches a view that starts there.
void prepareUse(Bytes memory, const ViewOwner& owner, const StreamRef& stream);

/// The two sides may overlap.
void copyBytes(Bytes from, Bytes to, const CopyPlan& plan, const StreamRef& stream);
void fillBytes(Bytes to, std::span<const std::byte> element, const CopyPlan& plan, const StreamRef& stream);

// HostTransfers.cpp
void copyOnHost(const std::byte* from, std::byte* to, const CopyPlan& plan);
void fillOnHost(std::byte* to, std::span<const std::byte> element, const CopyPlan& plan);

/// Contiguous elements of two convertible types, which do not overlap.
struct Conversion {
    const std::byte* from;
    ElementType fromType;
    std::byte* to;
    ElementType toType;
    std::size_t count;
};

void convertOnHost(const Conversion& conversion);

// HostConversion.cpp: on this thread alone.
void convertHere(const Conversion& conversion) noexcept;

// CudaTransfers.cpp
void copyWithCuda(Bytes from, Bytes to, const CopyPlan& plan, const StreamRef& stream);
void fillWithCuda(Bytes to, std::span<const std::byte> element, const CopyPlan& plan, const StreamRef& stream);

/// Both sides are within the reach of `deviceOfQueue(stream, cudaMemory)`.
void convertWithCuda(const Conversion& conversion, const StreamRef& stream, const void* cudaMemory);

/// The device on which a call on that stream and memory runs.
int deviceOfQueue(const StreamRef& stream, const void* cudaMemory);

/// Orders a consumer's stream after a producer's, for memory that leaves the library. Returns its device.
int handOver(Bytes memory, bool empty, const ViewOwner& owner, const StreamRef& producer, const StreamRef& consumer);

/// Waits for the stream, or with none for all work. Throws `std::logic_error` if it is capturing.
void awaitQueue(const StreamRef& stream, const void* cudaMemory);

} // namespace Mila::Dnn::Compute::Detail
