#pragma once

#include <Mila/Compute/Platform/Progress.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

namespace Mila::Dnn::Compute::Detail {

/// Contiguous bytes in any kind of memory.
struct MemoryRun {
    Bytes memory;
    std::size_t bytes = 0;
    ViewOwner owner{};
};

/// Some of a run, as the host finds it.
struct RunPart {
    std::size_t run;
    std::size_t offset; ///< In the run.
    std::span<std::byte> bytes;
    std::size_t following; ///< The same thread will next take up to so many bytes, of this run and the later ones.
};

/// Reads or writes a part's bytes. Several threads call it.
using HostSide = std::function<void(const RunPart&)>;

/// The grain for a file that is read through the system's cache.
inline constexpr std::size_t cachedFileGrain = std::size_t{1} << 20;

/// Has the host read all the runs, or write them. It follows the earlier work on `stream`, or all earlier work, and has
/// ended on return. It takes at most 64 MiB of host memory. For `grain`, see `PageSource::Transfer`.
void relayThroughHost(std::span<const MemoryRun> runs, bool toHost, const HostSide& side, const StreamRef& stream,
                      const Progress& progress, std::size_t grain = 0);

} // namespace Mila::Dnn::Compute::Detail
