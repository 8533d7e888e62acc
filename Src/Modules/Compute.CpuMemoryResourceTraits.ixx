module;
#define MILA_COMPUTE_IN_MODULE
#include <Mila/Compute/Pool/Recording.hpp>
#include <Mila/Compute/Resources/CpuMemoryResource.hpp>
#include <Mila/Compute/Resources/Region.hpp>

export module Compute.CpuMemoryResourceTraits;

export import Compute.MemoryResourceTraits;
export import Compute.StandardOperators;

#include "PoolNames.inc"

export namespace Mila::Dnn::Compute {
using Compute::CpuMemoryResource;
} // namespace Mila::Dnn::Compute

// Naming a specialisation keeps it in the module.
export namespace Mila::Dnn::Compute::Detail {
using CpuRegionSpecialisation = MemoryResourceTraits<Region<CpuMemoryResource>>;
using CpuSpecialisation = MemoryResourceTraits<CpuMemoryResource>;
} // namespace Mila::Dnn::Compute::Detail
