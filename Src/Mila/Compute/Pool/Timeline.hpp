#pragma once

#include <Mila/Compute/Platform/BriefLock.hpp>
#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/System.hpp>
#include <Mila/Compute/Pool/Counter.hpp>
#include <Mila/Compute/Pool/Horizon.hpp>

#include <atomic>
#include <limits>
#include <memory>

namespace Mila::Dnn::Compute {
class Pool;

namespace Detail {

class Lane;
struct Fence;

/// A timeline's way to its lane in each pool, without a lock.
class LaneSlots {
public:
    static constexpr std::size_t count = 16;

    /// `usual` is the slot that this pool tries first. The lane may be stale, so its user checks it.
    [[nodiscard, MILA_COMPUTE_INLINE]] Lane* find(const Pool* pool, std::size_t usual) const noexcept {
        return slots_[usual].pool.load(std::memory_order_acquire) == pool
                   ? slots_[usual].lane.load(std::memory_order_acquire)
                   : nullptr;
    }

    [[nodiscard]] Lane* findAnywhere(const Pool* pool) const noexcept;
    void set(const Pool* pool, std::size_t usual, Lane* lane) noexcept;
    void forget(const Lane* lane) noexcept;
    void clear() noexcept;

private:
    struct Slot {
        std::atomic<const Pool*> pool{nullptr};
        std::atomic<Lane*> lane{nullptr};
    };

    std::array<Slot, count> slots_;
};

} // namespace Detail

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

    /// What an event stands for: a timeline's work up to a ticket, and all which that follows.
    struct Mark {
        std::weak_ptr<Timeline> timeline;
        Ticket ticket = 0;
        Detail::Horizon horizon;
    };

    Timeline();
    Timeline(const Timeline&) = delete;
    Timeline& operator=(const Timeline&) = delete;
    virtual ~Timeline() = default;

    /// A relaxed load is enough. The driver orders the queuing of work and the recording of a fence by a lock of its
    /// own. If the fence came first, so did its `cut`, and a ticket that is taken after the queuing is a later one.
    [[nodiscard]] Ticket now() const noexcept { return next_.load(std::memory_order_relaxed); }

    /// Whether the ticket's work is known to have ended, without asking the device.
    [[nodiscard]] bool reached(Ticket ticket) const noexcept { return ticket <= done_.load(std::memory_order_acquire); }

    /// Asks whether the ticket's work has ended. Never waits for it.
    Progress poll(Ticket ticket) { return reached(ticket) ? Progress::reached : ask(ticket, true); }

    /// Records a fence for the work queued so far, so that it can be seen to end whatever follows it.
    void fence() { ask(now(), false); }

    /// Whether all work that it will ever have is known to have ended.
    [[nodiscard]] bool ended() const noexcept { return reached(lastTicket); }

    /// Waits for the work queued so far. Only a timeline of all work whose polls are `unfenced` needs it.
    virtual void finish() {}

    /// Lets some time pass, for a host that waits until a poll succeeds.
    virtual void pause(std::chrono::microseconds time) { Detail::System::sleepFor(time); }

    /// Whether it stands for all work on a device.
    [[nodiscard]] virtual bool isAllWork() const noexcept { return false; }

    /// Call it before recording an event of the program's.
    [[nodiscard]] Mark mark() noexcept;

    /// Call it after this timeline was made to wait for the mark's event.
    void noteWait(const Mark& mark) noexcept;

    /// Call it after the host has waited for the ticket's work.
    void noteEnded(Ticket ticket) noexcept;

    /// Whether work that is queued here from now on comes after that ticket's. A stale `waited_` only says no.
    [[nodiscard]] bool follows(const Timeline& other, Ticket ticket) const noexcept {
        return &other == this || other.reached(ticket) ||
               (waited_.load(std::memory_order_relaxed) && covers(other, ticket));
    }

    /// Makes it follow the fence, without the host waiting. False if that cannot be done.
    virtual bool waitFor(const Detail::Fence& /*fence*/) { return false; }

    /// Timelines with the same number share pages with no others. Work with a number may run again at any time until
    /// its timeline closes, as a graph's does.
    [[nodiscard]] virtual std::uint64_t partition() const noexcept { return 0; }
    [[nodiscard]] bool replays() const noexcept { return partition() != 0; }

    /// Whether it has an owner who says when it closes, and may ask for a freed block's address again. Its lane then
    /// keeps all its memory and stitches.
    [[nodiscard]] virtual bool keepsLayout() const noexcept { return false; }

    /// For a graph: what holds the work that its stream had queued before the capture.
    [[nodiscard]] virtual Timeline* continues() const noexcept { return nullptr; }

    /// Whether no more calls are expected on it, so that its lanes may go.
    [[nodiscard]] bool closed() const noexcept { return closed_.load(); }
    void close() noexcept;
    void reopen() noexcept { closed_.store(false); }

    [[nodiscard]] Detail::LaneSlots& lanes() noexcept { return lanes_; }

    /// A number that no earlier call in this process has given.
    static std::uint64_t uniqueNumber();

protected:
    virtual Progress query(Ticket ticket) = 0;

    /// Call before recording a fence. Returns the last ticket that the fence serves.
    Ticket cut() noexcept;

    /// Notes that all tickets up to this one are reached; by default, all that there will ever be.
    void advance(Ticket ticket = lastTicket) noexcept { Detail::raiseTo(done_, ticket); }

    /// The mark of a fence that was recorded earlier.
    [[nodiscard]] Mark markOf(Ticket ticket, const Detail::Horizon& followed = {}) noexcept;

private:
    Progress ask(Ticket ticket, bool forPool);
    [[nodiscard]] bool covers(const Timeline& other, Ticket ticket) const noexcept;

    std::atomic<Ticket> next_{1};
    std::atomic<Ticket> done_{0};
    std::uint64_t number_;
    std::atomic<bool> closed_{false};
    std::atomic<bool> waited_{false};
    mutable Detail::SpinLock horizonLock_;
    Detail::LaneSlots lanes_;
    Detail::Horizon horizon_;
};

/// A timeline whose work has always ended: a host thread, or a stream in a dry run.
class HostTimeline final : public Timeline {
public:
    HostTimeline() { advance(); }

private:
    Progress query(Ticket /*ticket*/) override { return Progress::reached; }
};

namespace Detail {

/// A timeline's work up to a ticket. One without a timeline has passed.
struct Fence {
    std::shared_ptr<Timeline> timeline;
    Timeline::Ticket ticket = 0;

    [[nodiscard]] bool reached() const noexcept { return !timeline || timeline->reached(ticket); }
    [[nodiscard]] Timeline::Progress poll() const {
        return timeline ? timeline->poll(ticket) : Timeline::Progress::reached;
    }
    [[nodiscard]] bool passed() const { return poll() == Timeline::Progress::reached; }
};

/// The work on a freed block: its own timeline's, and that of one other.
using FencePair = std::array<Fence, 2>;

/// Polls them all.
inline bool anyPending(std::span<const Fence> fences) {
    return std::ranges::count(fences, Timeline::Progress::pending, &Fence::poll) != 0;
}

} // namespace Detail
} // namespace Mila::Dnn::Compute
