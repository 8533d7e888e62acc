#pragma once

#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/Lane.hpp>
#include <Mila/Compute/Pool/Seat.hpp>

#include <list>
#include <set>

namespace Mila::Dnn::Compute::Detail {

/// A pool's lanes. They are reused but never destroyed, so any thread may walk them without a lock.
class LaneSet {
public:
    class Iterator {
    public:
        explicit Iterator(Lane* lane) noexcept : lane_(lane) {}
        Lane& operator*() const noexcept { return *lane_; }
        void operator++() noexcept { lane_ = lane_->nextInPool; }
        bool operator==(const Iterator&) const = default;

    private:
        Lane* lane_;
    };

    [[nodiscard]] Iterator begin() const noexcept { return Iterator(first_.load(std::memory_order_acquire)); }
    [[nodiscard]] static Iterator end() noexcept { return Iterator(nullptr); }

    /// The timeline's lane. A new timeline takes over the lane of one that has closed, if there is one. A graph
    /// would keep all that is in it, and so takes only an empty one.
    Lane& open(const Pool* pool, Timeline& timeline, Lane::Kind kind, Timeline& everything) {
        if (const std::scoped_lock lock(mutex_); byTimeline_.contains(&timeline)) {
            return *byTimeline_[&timeline];
        }
        const auto [lane, closed] = findVacant(timeline.replays());
        const std::scoped_lock lock(mutex_);
        const auto [entry, fresh] = byTimeline_.try_emplace(&timeline);
        if (fresh) {
            ScopeExit rollback([&] { byTimeline_.erase(&timeline); });
            if (lane != nullptr && (Lane::Guard(lane->lock), lane->passOn(*closed, timeline))) {
                byTimeline_.erase(closed.get());
                entry->second = lane;
            } else {
                entry->second = &add(pool, timeline, kind, everything);
            }
            rollback.cancel();
        }
        return *entry->second;
    }

    /// This thread's lane for calls without a stream, or null if it has yet to be opened.
    [[nodiscard]] Lane* streamless() const noexcept {
        return streamless_[Seat::ofThisThread()].load(std::memory_order_acquire);
    }

    /// Opens that lane. A thread that meets another there moves to one of its own.
    Lane& openStreamless(const Pool* pool, Timeline& everything) {
        if (const Lane* lane = streamless(); lane != nullptr && lane->threadsInNeed != 0) {
            Seat::moveApart();
        }
        if (streamless() == nullptr) {
            if (const std::scoped_lock lock(mutex_); streamless() == nullptr) {
                Lane& fresh = add(pool, everything, Lane::Kind::streamless, everything);
                fresh.seat = Seat::ofThisThread();
                streamless_[fresh.seat] = &fresh;
            }
        }
        return *streamless();
    }

    /// Calls `visit(lane, link)` on the live block at `key`, with its lane locked. False if there is none.
    template <class Visitor> bool withBlock(Address key, Lane* likely, Visitor visit) {
        const auto search = [&](Lane& lane) {
            const Lane::Guard guard(lane.lock);
            Block** link = lane.arena.live().find(key);
            return *link != nullptr && (visit(lane, link), true);
        };
        auto& hint = homes_[key / mebibyte % homes_.size()];
        Lane* const hinted = hint.load(std::memory_order_acquire);
        if (hinted != nullptr && search(*hinted)) {
            return true;
        }
        const auto searchAndNote = [&](Lane& lane) { return search(lane) && (hint.store(&lane), true); };
        if (likely != nullptr && searchAndNote(*likely)) {
            return true;
        }
        for (Lane& lane : *this) {
            if (searchAndNote(lane)) {
                return true;
            }
        }
        return false;
    }

    /// Call when a lane has passed its allowance. Allowances add up to the peak, so the peak is
    /// known without a counter that all threads share.
    void notePeak(Lane& asking) {
        const std::scoped_lock lock(mutex_);
        asking.lastShareAsked = ++shares_;
        // Lanes that have asked lately divide the room, so that they do not take it from each other in turn.
        const auto active = [this](const Lane& lane) {
            return lane.lastShareAsked != 0 && shares_ - lane.lastShareAsked < 4 * lanes_.size();
        };
        std::size_t live = 0;
        std::size_t sharers = 0;
        for (Lane& lane : *this) {
            lane.liveAtShare = lane.liveBytes.get();
            live += lane.liveAtShare;
            sharers += active(lane) ? 1 : 0;
        }
        peakLive_.set(std::max(peakLive_.get(), live));
        const std::size_t share = (peakLive_.get() - live) / std::max<std::size_t>(sharers, 1);
        for (Lane& lane : *this) {
            lane.allowance.set(lane.liveAtShare + (active(lane) ? share : 0));
        }
    }

    /// Whether the lane's timeline or thread has ended. Unlike the lane's lock, this does not disturb its thread.
    [[nodiscard]] bool hasClosed(const Lane& lane) {
        const std::scoped_lock lock(mutex_); // Timelines change only under it.
        return lane.timeline->closed() || Seat::vacated(lane.seat);
    }

    /// How many threads, this one included, last needed room in a lane that is open and holds memory.
    [[nodiscard]] std::size_t threadsThatGrew() {
        std::set<const void*> threads{nullptr, BiasedLock::thisThread()};
        for (Lane& lane : *this) {
            threads.insert(lane.arena.heap().bytes() == 0 || hasClosed(lane) ? nullptr : lane.lastThreadInNeed.load());
        }
        return threads.size() - 1;
    }

    /// The freed bytes that wait for all work.
    [[nodiscard]] std::size_t bytesAfterEverything() const noexcept {
        std::size_t bytes = 0;
        for (const Lane& lane : *this) {
            bytes += lane.deferred.bytesAfterEverything();
        }
        return bytes;
    }

    void resetPeak() {
        peakLive_.set(0);
        notePeak(*begin());
    }

    [[nodiscard]] std::size_t peakLive() const noexcept { return peakLive_.get(); }
    std::mutex& mutex() noexcept { return mutex_; }

private:
    Lane& add(const Pool* pool, Timeline& timeline, Lane::Kind kind, Timeline& everything) {
        Lane& fresh = lanes_.emplace_back(pool, timeline.shared_from_this(), kind, everything);
        fresh.nextInPool = first_.load();
        first_.store(&fresh);
        return fresh;
    }

    std::pair<Lane*, std::shared_ptr<Timeline>> findVacant(bool empty) {
        for (Lane& lane : *this) {
            if (lane.streamless || (empty && lane.arena.heap().bytes() != 0) || !hasClosed(lane)) {
                continue;
            }
            const Fence fence = lane.freeFence();
            if (fence.timeline->replays() && lane.arena.live().size() != 0) {
                continue;
            }
            if (fence.timeline->poll(fence.timeline->now()) == Timeline::Progress::reached || fence.passed()) {
                return {&lane, fence.timeline};
            }
        }
        return {};
    }

    std::mutex mutex_; ///< Never held over a driver call.
    std::list<Lane> lanes_;
    std::atomic<Lane*> first_{nullptr};
    std::unordered_map<const Timeline*, Lane*> byTimeline_;
    std::array<std::atomic<Lane*>, 1024> homes_{}; ///< Where a block near an address was last found.
    std::array<std::atomic<Lane*>, Seat::count> streamless_{};
    Counter peakLive_;
    std::uint64_t shares_ = 0;
};

} // namespace Mila::Dnn::Compute::Detail
