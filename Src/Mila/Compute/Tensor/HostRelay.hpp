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

/// Reads or writes `bytes`, which stand for those of a run from `offset` on. Several threads call it.
using HostSide = std::function<void(std::size_t run, std::size_t offset, std::span<std::byte> bytes)>;

/// Has the host read all the runs, or write them. It follows the earlier work on `stream`, or all earlier work, and has
/// ended on return. It takes at most 64 MiB of host memory.
void relayThroughHost(std::span<const MemoryRun> runs, bool toHost, const HostSide& side, const StreamRef& stream,
                      const Progress& progress);

} // namespace Mila::Dnn::Compute::Detail
