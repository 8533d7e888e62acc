#pragma once

#include "TorchStream.hpp"

#include <Mila/Compute/Platform/BriefLock.hpp>
#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Sharing/Sharing.hpp>

#include <c10/util/flat_hash_map.h>

namespace Mila::Python {

/// A block that PyTorch has asked for.
struct Allocation {
    /// What few of them have.
    struct Extras {
        Stack stack;
        MempoolId_t pool = defaultPool;
        std::shared_ptr<Timeline> timeline; ///< Of its private pool and stream.
        bool native = false; ///< PyTorch's own allocator has made it.
        std::vector<TorchStream> users; ///< From `record_stream`.
        std::shared_ptr<const Export> exported{}; ///< Once it has been sent to another process.
    };

    [[nodiscard]] std::size_t size() const noexcept { return Detail::roundUp(bytes, Detail::cudaAlignment); }
    [[nodiscard]] MempoolId_t pool() const noexcept { return extras ? extras->pool : defaultPool; }
    [[nodiscard]] bool native() const noexcept { return extras && extras->native; }
    [[nodiscard]] bool hasUsers() const noexcept { return extras && !extras->users.empty(); }

    /// Whether the device's pool takes care of its other streams.
    [[nodiscard]] bool ordinary() const noexcept { return !extras || (!extras->native && !extras->timeline); }

    /// Whether its memory stays with the plug-in after its free, until its users have finished.
    [[nodiscard]] bool awaitsUsers() const noexcept { return hasUsers() && !ordinary(); }

    std::size_t bytes = 0;
    TorchStream stream;
    DeviceIndex device = 0;
    std::shared_ptr<Extras> extras;
    const CudaResource* resource = nullptr; ///< The device's pool, or a region of it.
};

/// The live allocations on all devices, by address, and PyTorch's figures of them. Thread-safe.
class Ledger {
public:
    struct Figures {
        Torch::DeviceStats torch;
        std::size_t pooledBytes = 0; ///< What the device's pool counts as live of them.
        std::size_t pooledBlocks = 0;
        std::uint64_t pooledEver = 0;
    };

    /// Call it before any other, on one thread.
    void addDevice() { figures_.emplace_back(); }

    /// Returns the bytes that are now allocated on its device.
    std::size_t open(void* pointer, Allocation allocation) {
        const std::scoped_lock lock(lock_);
        const Allocation& added = live_.emplace(pointer, std::move(allocation)).first->second;
        count(added, &Stat::increase);
        countActive(added, &Stat::increase);
        countPooled(added, 1);
        return allocatedOn(added.device);
    }

    /// Ends its life, and returns it with the bytes that stay allocated. One with users stays active until `settle`.
    std::optional<std::pair<Allocation, std::size_t>> close(void* pointer) noexcept {
        const std::scoped_lock lock(lock_);
        const auto known = live_.find(pointer);
        if (known == live_.end()) {
            return std::nullopt;
        }
        Allocation closed = std::move(known->second);
        live_.erase(known);
        count(closed, &Stat::decrease);
        if (!closed.hasUsers()) {
            countActive(closed, &Stat::decrease);
        }
        countPooled(closed, closed.awaitsUsers() ? 0 : -1);
        const std::size_t rest = allocatedOn(closed.device);
        return std::pair(std::move(closed), rest);
    }

    void settle(const Allocation& allocation) noexcept {
        const std::scoped_lock lock(lock_);
        countActive(allocation, &Stat::decrease);
        countPooled(allocation, allocation.awaitsUsers() ? -1 : 0);
    }

    [[nodiscard]] std::optional<Allocation> find(const void* pointer) {
        const std::scoped_lock lock(lock_);
        const auto known = live_.find(const_cast<void*>(pointer));
        return known != live_.end() ? std::optional(known->second) : std::nullopt;
    }

    /// Returns whether the device's pool must be told too. Of such a block's users only the figures need to know here,
    /// so those whose handles may be gone by its free are left out.
    bool addUser(void* pointer, const TorchStream& user) {
        const std::scoped_lock lock(lock_);
        const auto known = live_.find(pointer);
        if (known == live_.end()) {
            return true;
        }
        Allocation& allocation = known->second;
        if (user != allocation.stream && (user.lasts() || !allocation.ordinary())) {
            allocation.extras = allocation.extras ? allocation.extras : std::make_shared<Allocation::Extras>();
            if (auto& users = allocation.extras->users; std::ranges::find(users, user) == users.end()) {
                users.push_back(user);
            }
        }
        return allocation.ordinary();
    }

    /// Gives the allocation that export, unless it has one. Returns the one that it has then.
    std::shared_ptr<const Export> setExport(void* pointer, const std::shared_ptr<const Export>& made) {
        const std::scoped_lock lock(lock_);
        auto& extras = live_.at(pointer).extras;
        extras = extras ? extras : std::make_shared<Allocation::Extras>();
        return extras->exported = extras->exported ? extras->exported : made;
    }

    /// Those of a device, or of one pool on it.
    [[nodiscard]] std::map<void*, Allocation> all(DeviceIndex device, std::optional<MempoolId_t> pool = {}) {
        std::map<void*, Allocation> found;
        const std::scoped_lock lock(lock_);
        for (const auto& [pointer, allocation] : live_) {
            if (allocation.device == device && (!pool || allocation.pool() == pool)) {
                found.emplace(pointer, allocation);
            }
        }
        return found;
    }

    /// Returns `action(figures)`, which runs under the lock.
    template <class Action> auto withFigures(DeviceIndex device, const Action& action) {
        const std::scoped_lock lock(lock_);
        return action(of(device));
    }

private:
    using Stat = c10::CachingAllocator::Stat;
    using StatType = c10::CachingAllocator::StatType;
    using Change = void (Stat::*)(std::size_t);

    [[MILA_COMPUTE_INLINE]] static void count(c10::CachingAllocator::StatArray& stats, const Allocation& allocation,
                                              Change change, std::size_t amount) noexcept {
        const bool small = allocation.size() <= c10::CachingAllocator::kSmallSize;
        for (const StatType type : {StatType::AGGREGATE, small ? StatType::SMALL_POOL : StatType::LARGE_POOL}) {
            (stats[static_cast<std::size_t>(type)].*change)(amount);
        }
    }

    [[MILA_COMPUTE_INLINE]] void count(const Allocation& allocation, Change change) noexcept {
        Torch::DeviceStats& stats = of(allocation.device).torch;
        count(stats.allocation, allocation, change, 1);
        count(stats.allocated_bytes, allocation, change, allocation.size());
    }

    [[MILA_COMPUTE_INLINE]] void countActive(const Allocation& allocation, Change change) noexcept {
        Figures& figures = of(allocation.device);
        count(figures.torch.active, allocation, change, 1);
        count(figures.torch.active_bytes, allocation, change, allocation.size());
        count(figures.torch.requested_bytes, allocation, change, allocation.bytes);
    }

    [[MILA_COMPUTE_INLINE]] void countPooled(const Allocation& allocation, int sign) noexcept {
        if (Figures& figures = of(allocation.device); !allocation.native()) {
            figures.pooledBytes += static_cast<std::size_t>(sign) * allocation.bytes;
            figures.pooledBlocks += static_cast<std::size_t>(sign);
            figures.pooledEver += sign > 0 ? 1 : 0;
        }
    }

    Figures& of(DeviceIndex device) noexcept { return figures_[static_cast<unsigned char>(device)]; }

    std::size_t allocatedOn(DeviceIndex device) noexcept {
        return static_cast<std::size_t>(of(device).torch.allocated_bytes.front().current);
    }

    Detail::SpinLock lock_;
    ska::flat_hash_map<void*, Allocation> live_;
    std::vector<Figures> figures_;
};

} // namespace Mila::Python
