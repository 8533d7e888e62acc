#pragma once

#include "Names.hpp"

#include <Mila/Compute/Platform/ScopeExit.hpp>

#include <thread>

namespace Mila::Python {

/// The private pools that PyTorch's own allocator serves: those whose segments the user makes, or wants left whole.
/// NCCL and symmetric memory rely on how it lays blocks out in them.
class NativePools {
public:
    NativePools(Torch::CUDAAllocator& native, DeviceIndex device) noexcept : native_(&native), device_(device) {}

    /// Returns `action(allocator)`, during which this thread's allocations there go to the pool.
    template <class Action> auto within(MempoolId_t pool, const Action& action) {
        const std::scoped_lock lock(mutex_);
        const c10::DeviceGuard onDevice({c10::kCUDA, device_});
        if (pool == defaultPool) {
            return action(*native_);
        }
        native_->beginAllocateToPool(device_, pool, [thread = std::this_thread::get_id()](cudaStream_t /*any*/) {
            return thread == std::this_thread::get_id();
        });
        const Detail::ScopeExit atEnd([&] {
            native_->endAllocateToPool(device_, pool);
            native_->releasePool(device_, pool);
        });
        return action(*native_);
    }

    void deallocate(void* pointer) const { deleter_(pointer); }
    Torch::CUDAAllocator* operator->() const noexcept { return native_; }

private:
    Torch::CUDAAllocator* native_;
    c10::DeleterFnPtr deleter_ = native_->raw_deleter(); ///< It is another while caching is off.
    DeviceIndex device_;
    std::recursive_mutex mutex_; ///< It takes one route to a pool at a time.
};

} // namespace Mila::Python
