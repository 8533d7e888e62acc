#pragma once

#include <Mila/Compute/Pool/Lanes/Lane.hpp>

#include <list>

namespace Mila::Dnn::Compute::Detail {

/// Keeps all of a pool's lanes, open or retired, for the pool's life.
class LaneStore {
public:
    explicit LaneStore(LaneContext& context) noexcept : context_(&context) {}

    Lane& open(Timeline& timeline, Lane::Kind kind, Partition& partition, Commons& commons) {
        const Mutex::Guard guard(mutex_);
        if (retired_.empty()) {
            retired_.reserve(std::bit_ceil(all_.size() + 1)); // So that `put` cannot fail.
            retired_.push_back(&all_.emplace_back(*context_));
        }
        Lane& lane = *retired_.back();
        lane.open(timeline, kind, partition, commons);
        retired_.pop_back();
        return lane;
    }

    void put(Lane& lane) noexcept {
        const Mutex::Guard guard(mutex_);
        retired_.push_back(&lane);
    }

    [[nodiscard]] std::size_t retiredBytes() noexcept {
        const Mutex::Guard guard(mutex_);
        return retired_.size() * sizeof(Lane);
    }

    /// For a fork, which holds the mutex.
    Mutex& mutex() noexcept { return mutex_; }
    std::list<Lane>& all() noexcept MILA_UNCHECKED_LOCKS { return all_; }

private:
    LaneContext* context_;
    Mutex mutex_;
    std::list<Lane> all_ MILA_GUARDED_BY(mutex_);
    std::vector<Lane*> retired_ MILA_GUARDED_BY(mutex_);
};

} // namespace Mila::Dnn::Compute::Detail
