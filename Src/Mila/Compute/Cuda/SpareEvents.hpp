#pragma once

#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>

#include <algorithm>
#include <bit>
#include <mutex>
#include <utility>
#include <vector>

namespace Mila::Dnn::Compute::Detail {

/// The events of fences that are gone. A timeline may die under a lane's lock, where the driver must not be called.
class SpareEvents {
public:
    static constexpr const char* processName = "SpareEvents";

    /// A spare event, or a new one. Needs the context current.
    CUresult take(const Context& context, CUevent& event) {
        std::unique_lock lock(mutex_);
        if (const auto spare = std::ranges::find(spares_, &context, &Spare::context); spare != spares_.end()) {
            event = std::exchange(*spare, spares_.back()).event;
            spares_.pop_back();
            return CUDA_SUCCESS;
        }
        spares_.reserve(std::bit_ceil(made_ + 1));
        ++made_;
        lock.unlock();
        return driver().EventCreate(&event, CU_EVENT_DISABLE_TIMING);
    }

    void give(const Context& context, CUevent event) noexcept {
        if (!forked()) { // Where a lost thread may hold the mutex.
            const std::scoped_lock lock(mutex_);
            spares_.push_back({&context, event});
        }
    }

    void destroyAll() noexcept {
        std::unique_lock lock(mutex_);
        while (!spares_.empty()) {
            const Spare spare = spares_.back();
            spares_.pop_back();
            --made_;
            lock.unlock();
            spare.context->dispose([event = spare.event] { return driver().EventDestroy(event); });
            lock.lock();
        }
    }

private:
    struct Spare {
        const Context* context;
        CUevent event;
    };

    std::mutex mutex_;
    std::vector<Spare> spares_; ///< It has room for all that were made, so that giving one back cannot fail.
    std::size_t made_ = 0;
};

} // namespace Mila::Dnn::Compute::Detail
