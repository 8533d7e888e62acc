#pragma once

#include <Mila/Compute/Cuda/StreamRef.hpp>

#include <optional>
#include <span>

namespace Mila::Dnn::Compute::Detail {

/// What CUDA knows of some memory, whatever kind it was said to be.
struct CudaMemory {
    enum class Kind : std::uint8_t { pinned, managed, device };

    /// Asks at both ends, and at the pages just within them, where a registered part would begin and end. Empty for
    /// pageable memory, and until the library uses CUDA.
    static std::optional<CudaMemory> within(std::span<const std::byte> memory) noexcept;

    /// Has the library use CUDA if anyone in the process has started that. It does not start it.
    static void joinOthers() noexcept;

    Kind kind;
    bool whole; ///< It all lies in one allocation or registered range.
};

/// Before the host touches what was given as CPU memory: if queued work can reach it, this waits for the stream.
void awaitIfPinned(std::initializer_list<std::span<const std::byte>> memories, const StreamRef& stream);

} // namespace Mila::Dnn::Compute::Detail
