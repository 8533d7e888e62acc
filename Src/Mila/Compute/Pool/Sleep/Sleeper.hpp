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

    /// Puts the first to sleep, and with it those of the others that are awake and can sleep: its regions.
    static void sleep(std::span<Sleeper* const> pools, Contents contents, const Progress& progress);

    /// Wakes the first, and those that went to sleep with it. Returns zero, or if there is no room, the bytes needed.
    static std::size_t wake(std::span<Sleeper* const> pools, HostCopy copy, const Progress& progress);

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

    void checkCanSleep() const;
    void close();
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
    bool sleepsWithParent_ = false;
};

} // namespace Detail
} // namespace Mila::Dnn::Compute
