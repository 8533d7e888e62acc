// Everything but the optional adaptors in Interop.
#pragma once

#include <Mila/Compute/Checkpoint/Checkpoint.hpp>
#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Cuda/CudaGraph.hpp>
#include <Mila/Compute/Resources/CpuMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaManagedMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaPinnedMemoryResource.hpp>
#include <Mila/Compute/Sharing/Sharing.hpp>
#include <Mila/Compute/Tensor/Tensor.hpp>
#include <Mila/Compute/Tensor/TensorAllocator.hpp>
