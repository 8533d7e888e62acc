#pragma once

#include <Mila/Compute/Resources/CudaResource.hpp>

namespace Mila::Dnn::Compute {

/// A device's own memory. A freed block serves the same stream again at once.
class CudaDeviceMemoryResource final : public CudaResource {
public:
    /// Throws `CudaError` if there is no such device.
    explicit CudaDeviceMemoryResource(int device = currentDevice());

private:
    friend class Region<CudaDeviceMemoryResource>;

    [[nodiscard]] std::shared_ptr<Detail::CudaPool> openRegion(std::string name, Backing backing) const;
};

template <> struct MemoryResourceTraits<CudaDeviceMemoryResource> : Detail::CudaResidentTraits {};

static_assert(checkMemoryResource<CudaDeviceMemoryResource>());

} // namespace Mila::Dnn::Compute
