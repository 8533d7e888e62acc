#pragma once

#include <Mila/Compute/Platform/ProcessObjects.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>
#include <Mila/Compute/Resources/Region.hpp>

#include <map>

namespace Mila::Python {

/// The regions that Python code has named, and which of them each thread is inside. PyTorch and CuPy share them.
/// They last as long as the process, since tensors may. Thread-safe.
class NamedRegions {
public:
    static constexpr const char* processName = "PythonRegions";
    using Resource = Dnn::Compute::CudaResource;
    using DeviceRegion = Dnn::Compute::Region<Dnn::Compute::CudaDeviceMemoryResource>;

    /// A region for each device, which is made when it is first needed.
    class Named {
    public:
        Named(std::string name, Dnn::Compute::Backing kind) : backing(kind), name_(std::move(name)) {}

        const Resource& on(int device) { return regionOn(device); }

        const DeviceRegion& regionOn(int device) {
            const std::scoped_lock lock(mutex_);
            auto known = regions_.find(device);
            if (known == regions_.end()) {
                known =
                    regions_.try_emplace(device, name_, Dnn::Compute::CudaDeviceMemoryResource(device), backing).first;
            }
            return known->second;
        }

        const Dnn::Compute::Backing backing;

    private:
        std::string name_;
        std::mutex mutex_;
        std::map<int, DeviceRegion> regions_;
    };

    static NamedRegions& instance() { return Dnn::Compute::Detail::processWide<NamedRegions>(); }

    NamedRegions() = default;
    NamedRegions(const NamedRegions&) = delete;
    NamedRegions& operator=(const NamedRegions&) = delete;
    virtual ~NamedRegions() = default;

    /// Throws `std::invalid_argument` if it is there with another backing.
    Named& open(const std::string& name, Dnn::Compute::Backing backing) {
        const std::scoped_lock lock(mutex_);
        Named& named = all_.try_emplace(name, name, backing).first->second;
        if (named.backing != backing) {
            throw std::invalid_argument("region \"" + name + "\" was first named with another value of `segments`");
        }
        any_ = true;
        return named;
    }

    /// Sends this thread's allocations to that region, or with null to none. Returns where they went before.
    Named* enter(Named* region) noexcept { return std::exchange(ofThisThread(), region); }

    /// Null outside any region.
    [[nodiscard]] Named* current() noexcept { return any_.load(std::memory_order_relaxed) ? ofThisThread() : nullptr; }

private:
    /// Virtual, so that every shared object uses the variable of the one that made this.
    virtual Named*& ofThisThread() noexcept {
        thread_local constinit Named* inside = nullptr;
        return inside;
    }

    std::atomic<bool> any_{false};
    std::mutex mutex_;
    std::map<std::string, Named> all_;
};

} // namespace Mila::Python
