module;
#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>

export module Compute.CudaDeviceProps;

export import Compute.StandardOperators;

export namespace Mila::Dnn::Compute {
using Compute::CudaDeviceAttribute;
using Compute::CudaDeviceProps;
using Compute::CudaError;
using Compute::CudaLuid;
using Compute::CudaUuid;
using Compute::NamedAttribute;
using Compute::allDevices;
using Compute::canAccessPeer;
using Compute::cudaDeviceAttributes;
using Compute::cudaDeviceCount;
using Compute::cudaIsAvailable;
using Compute::deviceWithMostFreeMemory;
using Compute::devicesFromJson;
using Compute::findDevice;
using Compute::toJson;
} // namespace Mila::Dnn::Compute
