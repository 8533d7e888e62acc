#pragma once

#include <Mila/Compute/Pool/Reclaimer.hpp>
#include <Mila/Compute/Pool/Sleep/SavedBytes.hpp>
#include <Mila/Compute/Pool/Sleep/SleepPlan.hpp>

namespace Mila::Dnn::Compute {

/// What a sleep does with the live blocks' bytes.
enum class Contents : std::uint8_t {
    save,
    discard ///< After waking, the blocks hold anything.
};

/// What waking does with the host memory that held the saved bytes.
enum class HostCopy : std::uint8_t {
    release,
    keep ///< The next sleep uses it again, and is faster.
};

namespace Detail {

/// Owns a pool's sleep. Nothing is given up before every step that can fail has passed, so a call that throws leaves
/// all pools as they were.
class Sleeper {
public:
    /// `divert(true)` must send all allocations to the slow path.
    Sleeper(LaneContext& context, Partitions& partitions, Growth& growth, Reclaimer& reclaimer, PageSource& source,
            std::function<void(bool)> divert) noexcept
        : context_(&context), partitions_(&partitions), growth_(&growth), reclaimer_(&reclaimer), source_(&source),
          divert_(std::move(divert)) {}

    /// Gives the sleepers of the pool's regions. It is called once no region can be added, and they outlive the call.
    using Regions = std::function<std::vector<Sleeper*>()>;

    /// What a wake found no room for.
    struct Shortage {
        Sleeper* pool;
        std::size_t bytes;
    };

    /// Puts the pool to sleep, and with it those of its regions that are awake and can sleep.
    void sleep(const Regions& regions, Contents contents, const Progress& progress);

    /// Wakes the pool, and the regions that went to sleep with it.
    [[nodiscard]] std::optional<Shortage> wake(const Regions& regions, HostCopy copy, const Progress& progress);

    /// Calls `enlist` for a new region, which starts asleep if this pool is.
    void addRegion(Sleeper& region, const std::function<void()>& enlist);

    /// For a region that has lost its last handle. From now on only its parent can wake it.
    void leaveToParent();

    /// True from the start of a sleep to the end of its waking.
    [[nodiscard]] bool asleep() const noexcept { return asleep_; }
    [[nodiscard]] std::size_t savedBytes() const noexcept { return saved_.heldBytes(); }

    /// While another process uses the pages, sleeping throws. Adding one throws if the pool sleeps.
    void addGuest();
    void removeGuest() noexcept { --guests_; }

    /// Call it when the source has lost all memory. The pool is then awake.
    void forget() noexcept;

    /// Undoes, in a forked child, a call that another thread was making.
    void forgetOtherThreads() noexcept;

private:
    class Turn;
    using Turns = std::list<Turn>;

    /// The turns of this pool, and of the regions for which `chosen` holds.
    [[nodiscard]] Turns takeTurns(const Regions& regions, const std::function<bool(Sleeper&)>& chosen);
    void save(Turns& turns, const Progress& progress) const;
    [[nodiscard]] std::optional<Shortage> restore(Turns& turns, const Progress& progress);
    [[nodiscard]] std::size_t sleepingBytes() const;
    void checkRoomFor(std::size_t bytes) const;

    void checkCanSleep() const;
    void close();
    [[nodiscard]] SleepPlan plan() const;
    [[nodiscard]] SleepPlan freeze();
    void transfer(PageSource::Transfer transfer, const SleepPlan& plan, const Progress& progress, std::size_t before,
                  std::size_t total);
    void settle() noexcept;
    [[nodiscard]] bool hasContents() const noexcept {
        return source_->shape().sleep == PageSource::Sleep::withContents;
    }

    LaneContext* context_;
    Partitions* partitions_;
    Growth* growth_;
    Reclaimer* reclaimer_;
    PageSource* source_;
    std::function<void(bool)> divert_;
    std::atomic<bool> asleep_{false};
    std::atomic<std::size_t> guests_{0};

    std::mutex turn_; ///< Held for a whole call, before any other lock of the pool. It guards the rest.
    std::atomic<std::thread::id> caller_;
    SavedBytes saved_;
    bool withParent_ = false; ///< Its last sleep was its parent's.
};

} // namespace Detail
} // namespace Mila::Dnn::Compute
