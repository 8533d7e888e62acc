#pragma once

#include <ATen/core/CachingHostAllocator.h>

namespace Mila::Python {

/// PyTorch's allocator of pinned memory, on the library's pool. It is made at the first call. `native` is PyTorch's
/// own, which goes on serving captures and host pools, and must last.
at::HostAllocator& hostAllocator(at::HostAllocator& native);

} // namespace Mila::Python
