#pragma once

#include <Mila/Compute/Cuda/StreamRef.hpp>

#include <optional>

namespace Mila::Dnn::Compute::Detail {

/// What CUDA knows of an address, whatever kind of memory it was said to be.
struct CudaMemory {
    enum class Kind : std::uint8_t { pinned, managed, device };

    /// Empty for pageable memory. Asking does not start CUDA: it is empty too unless the library has done so, or
    /// `stream` shows that someone else has.
    static std::optional<CudaMemory> at(const void* pointer, const StreamRef& stream = {});

    /// The same, for memory that someone says is CUDA's.
    static std::optional<CudaMemory> claimedAt(const void* pointer);

    Kind kind;
    Address end; ///< Of the allocation or the registered range.
};

/// Before the host touches what was given as CPU memory: if queued work can reach it, this waits for the stream.
void awaitIfPinned(std::initializer_list<const void*> pointers, const StreamRef& stream);

} // namespace Mila::Dnn::Compute::Detail
