#pragma once

#include <Mila/Compute/Resources/CudaResource.hpp>

namespace Mila::Dnn::Compute {

/// Page-locked host memory that every device can reach. A freed block is reused once its work has ended.
class CudaPinnedMemoryResource final : public CudaResource {
public:
    /// Throws `CudaError` if there is no such device.
    explicit CudaPinnedMemoryResource(int device = currentDevice());
};

template <> struct MemoryResourceTraits<CudaPinnedMemoryResource> : Detail::CudaTraits {
    static constexpr bool host_accessible = true;
    static constexpr bool low_latency_access = true;
    static constexpr bool supports_zero_copy = true;
    static constexpr bool is_page_locked = true;
};

static_assert(checkMemoryResource<CudaPinnedMemoryResource>());

} // namespace Mila::Dnn::Compute
