#include "PrivatePools.hpp"

#include <Mila/Compute/Cuda/ResolvedStream.hpp>

namespace Mila::Python {

PrivatePools::Private& PrivatePools::at(MempoolId_t id) {
    const auto known = pools_.find(id);
    TORCH_CHECK(known != pools_.end(), "there is no memory pool (", id.first, ", ", id.second, ") on device ",
                int{device_});
    return known->second;
}

void PrivatePools::makeNativeLocked(MempoolId_t id, std::shared_ptr<Torch::CUDAAllocator> segments) {
    if (Private& pool = at(id); !pool.native) {
        native_->createOrIncrefPool(device_, id, std::move(segments));
        pool.native = true;
    }
}

PrivatePools::Private& PrivatePools::holdLocked(MempoolId_t id, std::shared_ptr<Torch::CUDAAllocator> segments) {
    Private& pool = pools_[id];
    if (segments || allNative_) {
        makeNativeLocked(id, std::move(segments));
    }
    ++pool.uses;
    return pool;
}

void PrivatePools::releaseLocked(MempoolId_t id) {
    if (Private& pool = at(id); --pool.uses == 0) {
        const bool native = pool.native;
        pools_.erase(id);
        if (native) {
            native_->releasePool(device_, id);
        }
    }
}

void PrivatePools::hold(MempoolId_t id, std::shared_ptr<Torch::CUDAAllocator> segments) {
    const std::scoped_lock lock(mutex_);
    holdLocked(id, std::move(segments));
}

void PrivatePools::release(MempoolId_t id) {
    const std::scoped_lock lock(mutex_);
    releaseLocked(id);
}

// A graph begins its route before its capture, so the filter does not accept even its own stream yet.
void PrivatePools::begin(MempoolId_t id, std::function<bool(cudaStream_t)> filter) {
    const TorchStream origin(c10::cuda::getCurrentCUDAStream(device_));
    const bool forCapture = origin.handle() != nullptr && !filter(origin.handle());
    std::list<Route> made(1);
    Route& route = made.front();
    route.pool = id;
    route.filter = std::move(filter);
    route.origin = origin;
    const std::scoped_lock lock(mutex_);
    dropFailedLocked(origin);
    if (const Private& pool = holdLocked(id, nullptr); forCapture) {
        route.capture.emplace(pool.memory, route.filter);
    }
    routes_.splice(routes_.begin(), made);
    anyRoute_ = true;
}

void PrivatePools::end(MempoolId_t id) {
    const std::scoped_lock lock(mutex_);
    auto route = std::ranges::find_if(
        routes_, [&](const Route& each) { return each.pool == id && each.thread == std::this_thread::get_id(); });
    route = route != routes_.end() ? route : std::ranges::find(routes_, id, &Route::pool);
    if (route != routes_.end()) {
        routes_.erase(route);
    } else {
        const auto dropped = dropped_.find(id);
        TORCH_CHECK(dropped != dropped_.end(), "endAllocatePool: not currently recording to mempool_id");
        dropped_.erase(dropped);
        holdLocked(id, nullptr); // For the release that follows.
    }
    anyRoute_ = !routes_.empty();
}

void PrivatePools::makeNative(MempoolId_t id) {
    const std::scoped_lock lock(mutex_);
    makeNativeLocked(id, nullptr);
}

void PrivatePools::setLending(MempoolId_t id, bool lends) {
    const std::scoped_lock lock(mutex_);
    if (lends || pools_.contains(id)) {
        at(id).lends = lends;
    }
}

void PrivatePools::dropFailedLocked(const TorchStream& valid) {
    routes_.remove_if([&](const Route& route) {
        const bool failed = route.capture && route.thread == std::this_thread::get_id() &&
                            (route.origin.lasts() || route.origin == valid) && !route.origin.capturing();
        if (failed) {
            dropped_.insert(route.pool);
            releaseLocked(route.pool);
        }
        return failed;
    });
    anyRoute_ = !routes_.empty();
}

void PrivatePools::dropFailed(const TorchStream& valid) {
    const std::scoped_lock lock(mutex_);
    dropFailedLocked(valid);
}

PrivatePools::Place PrivatePools::placeIn(MempoolId_t id, const TorchStream& stream) {
    Private& pool = at(id);
    auto& timeline = pool.timelines[stream.handle()];
    if (!timeline && !pool.native) {
        timeline = stream.use([&](const StreamRef& ref) { return pool.memory->timelineOf(ref.get(), ref.timeline()); });
    }
    return {{}, id, pool.native ? nullptr : timeline, pool.native, {}};
}

std::optional<PrivatePools::Place> PrivatePools::placeFor(const TorchStream& stream) {
    const std::scoped_lock lock(mutex_);
    dropFailedLocked(stream);
    // The filter of a failed capture may refer to a graph that is gone, so it is asked no more than it must be.
    const auto route = std::ranges::find_if(routes_, [&](const Route& each) {
        return (!each.capture || stream.capturing()) && each.filter(stream.handle());
    });
    if (route == routes_.end()) {
        return std::nullopt;
    }
    if (route->capture && std::ranges::find(route->shown, stream) == route->shown.end()) {
        // Other threads then keep their events off that stream.
        stream.use(
            [this](const StreamRef& ref) { Detail::ResolvedStream::of(ref, Detail::Context::primary(device_)); });
        route->shown.push_back(stream);
    }
    return placeIn(route->pool, stream);
}

std::vector<PrivatePools::Place> PrivatePools::lenders(const TorchStream& stream) {
    std::vector<Place> places;
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, pool] : pools_) {
        if (pool.lends) {
            places.push_back(placeIn(id, stream));
        }
    }
    return places;
}

int PrivatePools::uses(MempoolId_t id) {
    const std::scoped_lock lock(mutex_);
    return at(id).uses;
}

bool PrivatePools::isNative(MempoolId_t id) {
    const std::scoped_lock lock(mutex_);
    return at(id).native;
}

std::map<std::uint64_t, MempoolId_t> PrivatePools::partitions() {
    std::map<std::uint64_t, MempoolId_t> found;
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, pool] : pools_) {
        if (!pool.native) {
            found.emplace(pool.memory->partition(), id);
        }
    }
    return found;
}

} // namespace Mila::Python
