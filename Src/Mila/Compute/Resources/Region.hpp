#pragma once

#include <Mila/Compute/Resources/CudaResource.hpp>
#include <Mila/Compute/Resources/ImmediateResource.hpp>

namespace Mila::Dnn::Compute {
namespace Detail {

template <class R>
using RegionBase = std::conditional_t<std::derived_from<R, CudaResource>, CudaResource, ImmediateResource>;

} // namespace Detail

/// A named part of a resource's memory, whose blocks share no page with any other's. So it can sleep, and be shared
/// with another process, by itself. It has the calls and traits of `R`, and its own statistics and limit; `R`'s
/// include it.
///
/// Copies are the same region. When the last one goes, the region is trimmed, and `R` can free its remaining blocks.
template <class R> class Region final : public Detail::RegionBase<R> {
    static_assert(
        requires(const R& resource) { resource.openRegion(std::string(), Backing::pages); },
        "A region is made of CudaDeviceMemoryResource, CpuMemoryResource or DryRunMemoryResource");

public:
    using Upstream = R;

    /// Throws `std::invalid_argument` for a name that is empty or over 4,096 bytes.
    explicit Region(std::string name, const R& resource = R(), Backing backing = Backing::pages)
        : Region(std::make_shared<const Lease>(resource, std::move(name), backing)) {}

    /// A region that was moved from is still a copy.
    Region(const Region&) = default;
    Region& operator=(const Region&) = default;
    ~Region() override = default;

    [[nodiscard]] const std::string& name() const noexcept { return this->pool().regionName(); }

    /// The resource that it is a part of.
    [[nodiscard]] const R& parent() const noexcept { return lease_->parent; }

private:
    struct Lease {
        Lease(const R& resource, std::string name, Backing backing)
            : parent(resource), region(resource.openRegion(std::move(name), backing)) {}
        Lease(const Lease&) = delete;
        Lease& operator=(const Lease&) = delete;
        ~Lease() { region->close(); }

        R parent;
        decltype(parent.openRegion({}, {})) region;
    };

    explicit Region(std::shared_ptr<const Lease> lease) noexcept
        : Detail::RegionBase<R>(*lease->region), lease_(std::move(lease)) {}

    std::shared_ptr<const Lease> lease_;
};

template <class R> struct MemoryResourceTraits<Region<R>> : MemoryResourceTraits<R> {};

} // namespace Mila::Dnn::Compute
