// The names of PyTorch's and of the library's that all of the plug-in uses.
#pragma once

#include <Mila/Compute/Cuda/Stream.hpp>

#include <c10/cuda/CUDACachingAllocator.h>

namespace Mila::Python {

using namespace Dnn::Compute;
namespace Torch = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;

/// The call stack of an allocation or a free.
using Stack = std::shared_ptr<c10::GatheredContext>;

inline constexpr MempoolId_t defaultPool{0, 0};

} // namespace Mila::Python
