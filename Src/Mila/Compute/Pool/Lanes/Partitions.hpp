#pragma once

#include <Mila/Compute/Pool/Lanes/Partition.hpp>
#include <Mila/Compute/Pool/Lanes/Seat.hpp>

#include <map>

namespace Mila::Dnn::Compute::Detail {

/// A pool's partitions. It finds the lane of a timeline, and that of a block.
class Partitions {
public:
    explicit Partitions(LaneContext& context)
        : context_(&context), store_(context), main_(std::make_shared<Partition>(store_)) {}

    /// The timeline's lane, which is opened if it has none. It may retire at any time.
    Lane& laneOf(Timeline& timeline);

    /// This thread's lane for calls without a stream, or null if it has yet to be opened.
    [[nodiscard]] Lane* streamless() const noexcept {
        return streamless_[Seat::ofThisThread()].load(std::memory_order_acquire);
    }

    /// Calls `attempt(lane)` on the lanes that may have the block at `key`, until it returns true. Null if it never
    /// does.
    template <class Attempt> Lane* findHome(Address key, Lane* likely, Attempt attempt) {
        auto& nearby = context_->homes.nearby(key);
        const std::array guesses{context_->homes.ofLoan(key).load(std::memory_order_acquire),
                                 nearby.load(std::memory_order_acquire), likely};
        for (auto guess = guesses.begin(); guess != guesses.end(); ++guess) {
            if (*guess != nullptr && std::find(guesses.begin(), guess, *guess) == guess && attempt(**guess)) {
                return *guess;
            }
        }
        const Mutex::Guard guard(mutex_);
        Lane* home = main_->findLane(attempt);
        for (auto other = others_.begin(); home == nullptr && other != others_.end(); ++other) {
            home = other->second->findLane(attempt);
        }
        nearby.store(home, std::memory_order_release);
        context_->homes.ofLoan(key).store(nullptr, std::memory_order_relaxed);
        return home;
    }

    /// The main one first. `visit` calls no timeline and no source.
    template <class Visitor> void forEach(Visitor visit) {
        const Mutex::Guard guard(mutex_);
        visit(*main_);
        for (const auto& [number, other] : others_) {
            visit(*other);
        }
    }

    template <class Visitor> void forEachLane(Visitor visit) {
        forEach([&visit](Partition& partition) { partition.forEachLane(visit); });
    }

    /// For calls that must hold no lock. The main one comes first.
    [[nodiscard]] std::vector<std::shared_ptr<Partition>> all();

    [[nodiscard]] Partition& main() const noexcept { return *main_; }

    /// Merges the partitions whose timelines have all closed into the main one. True if there were any.
    bool mergeClosed();

    /// One other than the main one, or null.
    [[nodiscard]] std::shared_ptr<Partition> find(std::uint64_t number);

    /// What a partition other than the main one has, used or free.
    [[nodiscard]] std::size_t bytesOf(std::uint64_t number);

    /// The addresses of each partition's memory, by its number.
    [[nodiscard]] std::map<std::uint64_t, std::vector<Span>> survey();

    [[nodiscard]] std::size_t metadataBytes();

    /// For a fork: takes and releases every lock of the lanes.
    void lockAll() noexcept;
    void unlockAll(bool inChild) noexcept;

private:
    LaneContext* context_;
    LaneStore store_;
    std::shared_ptr<Partition> main_;
    Mutex mutex_;
    std::map<std::uint64_t, std::shared_ptr<Partition>> others_ MILA_GUARDED_BY(mutex_);
    std::array<std::atomic<Lane*>, Seat::count> streamless_{};
};

} // namespace Mila::Dnn::Compute::Detail
