module;
#include <Mila/Compute/Traits/MemoryResourceTraits.hpp>

export module Compute.MemoryResourceTraits;

export namespace Mila::Dnn::Compute {
using Compute::checkHostAccess;
using Compute::checkMemoryResource;
using Compute::DefaultMemoryResourceTraits;
using Compute::forEachTrait;
using Compute::HasMemoryResourceTraits;
using Compute::IsDeviceMemoryResource;
using Compute::IsHighBandwidth;
using Compute::IsHostMemoryResource;
using Compute::MemoryResourceTraits;
using Compute::RequiresContextBinding;
using Compute::SupportsConcurrentKernels;
using Compute::SupportsPeerAccess;
using Compute::SupportsTextureMemory;
using Compute::SupportsUnifiedMemory;
} // namespace Mila::Dnn::Compute
