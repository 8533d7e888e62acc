#pragma once

namespace Mila::Python {

/// From now on, the pools learn from PyTorch's events which stream follows which. It does nothing if a tool such as
/// PyTorch's CUDA sanitizer has the hooks, and that may still take them over.
void followTorchEvents() noexcept;

} // namespace Mila::Python
