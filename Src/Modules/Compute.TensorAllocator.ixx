module;
#define MILA_COMPUTE_IN_MODULE
#include <Mila/Compute/Tensor/TensorAllocator.hpp>

export module Compute.TensorAllocator;

export import Compute.CpuMemoryResourceTraits;
export import Compute.CudaDeviceMemoryResourceTraits;

export namespace Mila::Dnn::Compute {
using Compute::IsResourceHandle;
using Compute::IsStreamOrdered;
using Compute::ResourceRef;
using Compute::TensorAllocator;
using Compute::UseRecorder;
} // namespace Mila::Dnn::Compute
