#pragma once

#include "Ledger.hpp"

/// The handles by which `torch.multiprocessing` sends tensors. PyTorch itself counts the receivers.
namespace Mila::Python {

/// The handle of a live block of the pool's.
Torch::ShareableHandle shareBlock(Ledger& ledger, void* pointer, const Allocation& allocation);

/// Opens such a handle. Null if it is one of CUDA's or of PyTorch's own.
std::shared_ptr<void> openSharedBlock(const std::string& handle);

} // namespace Mila::Python
