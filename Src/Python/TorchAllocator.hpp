#pragma once

namespace Mila::Python {

/// Makes PyTorch allocate from the device pools. Throws if it has begun to use another allocator.
void useInPyTorch();

} // namespace Mila::Python
