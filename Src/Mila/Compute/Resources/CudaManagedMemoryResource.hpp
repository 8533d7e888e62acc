#pragma once

#include <Mila/Compute/Resources/CudaResource.hpp>

namespace Mila::Dnn::Compute {

/// Memory that migrates between the host and the devices. A freed block is reused once its work has ended.
/// Where the host may not touch managed memory while kernels run, this gives pinned memory.
class CudaManagedMemoryResource final : public CudaResource {
public:
    /// Throws `CudaError` if there is no such device.
    explicit CudaManagedMemoryResource(int device = currentDevice());
};

template <> struct MemoryResourceTraits<CudaManagedMemoryResource> : Detail::CudaResidentTraits {
    static constexpr bool host_accessible = true;
    static constexpr bool supports_unified_memory = true;
    static constexpr bool supports_zero_copy = true;
    static constexpr bool supports_prefetching = true;
    static constexpr bool supports_memory_advise = true;
};

static_assert(checkMemoryResource<CudaManagedMemoryResource>());

} // namespace Mila::Dnn::Compute
