#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>

namespace Mila::Dnn::Compute {
namespace Detail {
class Lane;
}

/// A queue of work that may touch memory: a stream, a graph, or all streams together.
///
/// A ticket stands for the work queued so far. Taking one is a plain load; a real fence need be recorded
/// only when someone polls, and then serves every ticket taken before it.
class Timeline : public std::enable_shared_from_this<Timeline> {
public:
    using Ticket = std::uint64_t;
    static constexpr Ticket lastTicket = std::numeric_limits<Ticket>::max();

    enum class Progress : std::uint8_t {
        reached,
        pending,
        unfenced, ///< No fence can be recorded. Only `finish`, on the timeline of all work, can tell that it has ended.
        blocked ///< Waiting cannot help: a graph lives.
    };

    Timeline() = default;
    Timeline(const Timeline&) = delete;
    Timeline& operator=(const Timeline&) = delete;
    virtual ~Timeline() = default;

    [[nodiscard]] Ticket now() const noexcept { return next_.load(std::memory_order_relaxed); }

    /// Whether the ticket's work is known to have ended, without asking the device.
    [[nodiscard]] bool reached(Ticket ticket) const noexcept { return ticket <= done_.load(std::memory_order_acquire); }

    /// Asks whether the ticket's work has ended. Never waits for it.
    Progress poll(Ticket ticket) { return reached(ticket) ? Progress::reached : query(ticket); }

    /// Whether all work that it will ever have is known to have ended.
    [[nodiscard]] bool ended() const noexcept { return reached(lastTicket); }

    /// Waits for the work queued so far. Only a timeline of all work whose polls are `unfenced` needs it.
    virtual void finish() {}

    /// Whether its work may run again at any time, as a graph's. Then no free block leaves its lane before it ends.
    [[nodiscard]] virtual bool replays() const noexcept { return false; }

    /// For a graph: what holds the work that its stream had queued before the capture.
    [[nodiscard]] virtual Timeline* continues() const noexcept { return nullptr; }

    /// Whether no more calls are expected on it, so that its lanes may pass to others.
    [[nodiscard]] bool closed() const noexcept { return closed_.load(); }

    void close() noexcept {
        closed_.store(true);
        for (auto& lane : lanes_) {
            lane.store(nullptr);
        }
    }

    void reopen() noexcept { closed_.store(false); }

protected:
    virtual Progress query(Ticket ticket) = 0;

    /// Call before recording a fence. Returns the last ticket that the fence serves.
    Ticket cut() noexcept { return next_.fetch_add(1); }

    /// Notes that all tickets up to this one are reached; by default, all that there will ever be.
    void advance(Ticket ticket = lastTicket) noexcept {
        Ticket done = done_.load();
        while (done < ticket && !done_.compare_exchange_weak(done, ticket)) {
        }
    }

private:
    friend class Pool;
    static constexpr std::size_t laneSlots = 16;

    std::atomic<Ticket> next_{1};
    std::atomic<Ticket> done_{0};
    std::atomic<bool> closed_{false};
    std::array<std::atomic<Detail::Lane*>, laneSlots> lanes_{}; ///< Each pool's way to its lane.
};

/// A timeline whose work has always ended: a host thread, or a stream in a dry run.
class HostTimeline final : public Timeline {
public:
    HostTimeline() noexcept { advance(); }

private:
    Progress query(Ticket /*ticket*/) override { return Progress::reached; }
};

namespace Detail {

struct Fence {
    std::shared_ptr<Timeline> timeline;
    Timeline::Ticket ticket = 0;

    [[nodiscard]] Timeline::Progress poll() const { return timeline->poll(ticket); }
    [[nodiscard]] bool passed() const { return poll() == Timeline::Progress::reached; }
};

/// Polls them all.
inline bool anyPending(std::span<const Fence> fences) {
    return std::ranges::count(fences, Timeline::Progress::pending, &Fence::poll) != 0;
}

} // namespace Detail
} // namespace Mila::Dnn::Compute
