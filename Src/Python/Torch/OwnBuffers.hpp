#pragma once

namespace Mila::Python {

/// Whether the code at that address, which has called the allocator, wants a buffer of PyTorch's own and no tensor's.
/// Such buffers stay out of regions: cuBLAS's workspace serves every model, whichever is asleep.
bool wantsOwnBuffer(const void* caller);

} // namespace Mila::Python
