#pragma once

#include <Mila/Compute/Tensor/Transfers.hpp>

/// Large transfers between pageable memory and a device, through a ring of pinned memory. Several threads
/// copy on one side of it while the link serves the other. Both calls return when every byte has arrived,
/// and wait for no other work.
namespace Mila::Dnn::Compute::Detail {

/// Copies `bytes`, from `offset` on, between the host's side and `pinned`. Several threads call it.
using SliceCopy = std::function<void(std::byte* pinned, std::size_t offset, std::size_t bytes)>;

void stageToDevice(const SliceCopy& source, std::byte* to, std::size_t bytes, const Progress& progress);
void stageToHost(const std::byte* from, std::byte* to, std::size_t bytes);

} // namespace Mila::Dnn::Compute::Detail
