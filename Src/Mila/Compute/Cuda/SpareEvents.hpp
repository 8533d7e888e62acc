#pragma once

#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>

#include <map>
#include <mutex>
#include <utility>

namespace Mila::Dnn::Compute::Detail {

/// The events of fences that are gone. A timeline may die under a lane's lock, where the driver must not be called.
class SpareEvents {
public:
    static constexpr const char* processName = "SpareEvents";

    /// A spare event, or a new one. Needs the context current.
    CUresult take(const Context& context, CUevent& event) {
        std::unique_lock lock(mutex_);
        if (const auto spare = events_.extract(&context)) {
            event = spare.mapped();
            return CUDA_SUCCESS;
        }
        lock.unlock();
        return driver().EventCreate(&event, CU_EVENT_DISABLE_TIMING);
    }

    void give(const Context& context, CUevent event) noexcept {
        if (!forked()) { // Where a lost thread may hold the mutex.
            const std::scoped_lock lock(mutex_);
            events_.emplace(&context, event);
        }
    }

    void destroyAll() noexcept {
        std::unique_lock lock(mutex_);
        const auto events = std::exchange(events_, {});
        lock.unlock();
        for (const auto& spare : events) {
            spare.first->dispose([event = spare.second] { return driver().EventDestroy(event); });
        }
    }

private:
    std::mutex mutex_;
    std::multimap<const Context*, CUevent> events_;
};

} // namespace Mila::Dnn::Compute::Detail
