#pragma once

namespace Mila::Python {

/// Makes PyTorch allocate device memory from the pools. Throws after its first use of CUDA.
void useInPyTorch();

} // namespace Mila::Python
