module;
#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>

export module Compute.CudaDeviceProps;

export import Compute.StandardOperators;

export namespace Mila::Dnn::Compute {
using Compute::allDevices;
using Compute::canAccessPeer;
using Compute::CudaDeviceAttribute;
using Compute::cudaDeviceAttributes;
using Compute::cudaDeviceCount;
using Compute::CudaDeviceProps;
using Compute::CudaError;
using Compute::cudaIsAvailable;
using Compute::CudaLuid;
using Compute::CudaUuid;
using Compute::devicesFromJson;
using Compute::deviceWithMostFreeMemory;
using Compute::findDevice;
using Compute::NamedAttribute;
using Compute::toJson;
} // namespace Mila::Dnn::Compute
