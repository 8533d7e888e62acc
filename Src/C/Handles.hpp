// What the opaque types of mila_compute.h are.
#pragma once

#include <Mila/Compute/Cuda/Stream.hpp>
#include <Mila/Compute/Resources/CpuMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaManagedMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaPinnedMemoryResource.hpp>
#include <Mila/Compute/Resources/Region.hpp>

#include <variant>

namespace Mila::Dnn::Compute::Detail {
#if MILA_COMPUTE_HAS_CUDA
using StreamForC = Stream;
using ResourceForC =
    std::variant<CpuMemoryResource, Region<CpuMemoryResource>, CudaPinnedMemoryResource, CudaManagedMemoryResource,
                 CudaDeviceMemoryResource, Region<CudaDeviceMemoryResource>>;
#else
using StreamForC = StreamRef;
using ResourceForC = std::variant<CpuMemoryResource, Region<CpuMemoryResource>>;
#endif
} // namespace Mila::Dnn::Compute::Detail

struct mila_stream : Mila::Dnn::Compute::Detail::StreamForC {};

struct mila_resource {
    Mila::Dnn::Compute::Detail::ResourceForC handle;
};
