// For RMM 26.06 and later.
#pragma once

#include <Mila/Compute/Interop/Cccl.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>

#include <rmm/mr/per_device_resource.hpp>

namespace Mila::Dnn::Compute {

/// Makes the device's pool RMM's current resource for that device, and returns the earlier one.
inline auto useInRmm(int device = currentDevice()) {
    return rmm::mr::set_per_device_resource(rmm::cuda_device_id(device),
                                            CcclResource(CudaDeviceMemoryResource(device)));
}

} // namespace Mila::Dnn::Compute
