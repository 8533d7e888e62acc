#pragma once

#include <Mila/Compute/Pool/DryRunSource.hpp>
#include <Mila/Compute/Resources/ImmediateResource.hpp>

namespace Mila::Dnn::Compute {

class DryRunMemoryResource;

template <> struct MemoryResourceTraits<DryRunMemoryResource> : DefaultMemoryResourceTraits {
    static constexpr bool device_accessible = true;
    static constexpr std::size_t preferred_alignment = 256;
    static constexpr std::size_t warp_size = 32;
    static constexpr bool high_bandwidth = true;
};

/// The device pool on addresses alone: its statistics give the footprint that a GPU would have.
/// Each new resource has a pool of its own, which its copies share. Copies and fills move no bytes.
class DryRunMemoryResource final : public ImmediateResource {
public:
    DryRunMemoryResource()
        : DryRunMemoryResource(std::make_shared<Pool>(Pool::Settings{"dry-run memory", Detail::cudaAlignment},
                                                      std::make_unique<DryRunSource>())) {}

    /// The same, whatever the ordinal.
    explicit DryRunMemoryResource(int /*device*/) : DryRunMemoryResource() {}

    static void copyFromHost(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) noexcept {}
    static void copyToHost(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) noexcept {}

private:
    friend class Region<DryRunMemoryResource>;

    [[nodiscard]] std::shared_ptr<Pool> openRegion(std::string name, Backing backing) const {
        const auto& own = static_cast<const DryRunSource&>(pool().source());
        return pool().openRegion(std::move(name), std::make_unique<DryRunSource>(own, backing));
    }

    explicit DryRunMemoryResource(std::shared_ptr<Pool> pool) noexcept
        : ImmediateResource(*pool), owned_(std::move(pool)) {}

    std::shared_ptr<Pool> owned_;
};

static_assert(checkMemoryResource<DryRunMemoryResource>());

} // namespace Mila::Dnn::Compute
