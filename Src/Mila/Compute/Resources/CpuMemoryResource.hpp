#pragma once

#include <Mila/Compute/Resources/ImmediateResource.hpp>

namespace Mila::Dnn::Compute {

/// Pageable host memory, on huge pages where the system has them. It needs no driver.
class CpuMemoryResource final : public ImmediateResource {
public:
    CpuMemoryResource();

    /// The same memory, whatever the ordinal.
    explicit CpuMemoryResource(int /*device*/) : CpuMemoryResource() {}

private:
    friend class Region<CpuMemoryResource>;

    [[nodiscard]] std::shared_ptr<Pool> openRegion(std::string name, Backing backing) const;
};

template <> struct MemoryResourceTraits<CpuMemoryResource> : DefaultMemoryResourceTraits {
    static constexpr bool is_cpu_resource = true;
    static constexpr bool host_accessible = true;
    static constexpr bool low_latency_access = true;
    static constexpr bool supports_atomic_operations = true;
};

static_assert(checkMemoryResource<CpuMemoryResource>());

} // namespace Mila::Dnn::Compute
