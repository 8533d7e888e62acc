#pragma once

#include <Mila/Compute/Tensor/Transfers.hpp>

/// Large transfers between pageable memory and a device. Several threads each move chunks through
/// pinned memory of their own, one chunk on the link while they fill the next. Both calls return when
/// every byte has arrived, and wait for no other work.
namespace Mila::Dnn::Compute::Detail {

/// Writes `bytes` of the source, from `offset` on, into pinned memory. Several threads call it.
using ChunkSource = std::function<void(std::byte* into, std::size_t offset, std::size_t bytes)>;

void stageToDevice(const ChunkSource& source, std::byte* to, std::size_t bytes, const Progress& progress);
void stageToHost(const std::byte* from, std::byte* to, std::size_t bytes);

} // namespace Mila::Dnn::Compute::Detail
