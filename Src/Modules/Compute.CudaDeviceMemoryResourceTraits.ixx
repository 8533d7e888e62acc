module;
#define MILA_COMPUTE_IN_MODULE
#include <Mila/Compute/Cuda/CudaGraph.hpp>
#include <Mila/Compute/Pool/Recording.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaManagedMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaPinnedMemoryResource.hpp>
#include <Mila/Compute/Resources/Region.hpp>
#include <Mila/Compute/Sharing/Sharing.hpp>

export module Compute.CudaDeviceMemoryResourceTraits;

export import Compute.MemoryResourceTraits;
export import Compute.StandardOperators;

#include "PoolNames.inc"

export namespace Mila::Dnn::Compute {
using Compute::Access;
using Compute::CudaDeviceMemoryResource;
using Compute::CudaError;
using Compute::CudaGraph;
using Compute::CudaManagedMemoryResource;
using Compute::CudaPinnedMemoryResource;
using Compute::CudaResource;
using Compute::currentDevice;
using Compute::Event;
using Compute::Export;
using Compute::Import;
using Compute::SharingError;
using Compute::Stream;
} // namespace Mila::Dnn::Compute

// Naming a specialisation keeps it in the module.
export namespace Mila::Dnn::Compute::Detail {
using DeviceRegionSpecialisation = MemoryResourceTraits<Region<CudaDeviceMemoryResource>>;
using DeviceSpecialisation = MemoryResourceTraits<CudaDeviceMemoryResource>;
using ManagedSpecialisation = MemoryResourceTraits<CudaManagedMemoryResource>;
using PinnedSpecialisation = MemoryResourceTraits<CudaPinnedMemoryResource>;
} // namespace Mila::Dnn::Compute::Detail
