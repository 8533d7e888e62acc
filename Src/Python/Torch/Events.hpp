#pragma once

namespace Mila::Python {

/// From now on, the pools learn from PyTorch's events which stream follows which. It does nothing if a tool such as
/// PyTorch's CUDA sanitizer has the hooks, and that may still take them over.
void followTorchEvents() noexcept;

/// Whether this thread has waited for a stream or a device since it last asked.
bool hasJustWaited() noexcept;

} // namespace Mila::Python
