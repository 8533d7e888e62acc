#pragma once

#include <Mila/Compute/Cuda/AllWork.hpp>
#include <Mila/Compute/Cuda/EventFences.hpp>
#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Platform/System.hpp>

#include <functional>

namespace Mila::Dnn::Compute::Detail {

/// The work of one CUDA stream, by whichever name it is called.
///
/// | the stream | its fences are recorded |
/// |---|---|
/// | has a `Stream` | when someone polls |
/// | is the legacy stream | the same, on a blocking stream that follows it: on itself they would order all others |
/// | is raw | during the calls that bring its handle, which may be destroyed at any other time |
///
/// The driver can crash if one thread records an event while another ends a capture of that stream. So once a `Stream`
/// has been seen capturing, it counts as raw for all but the thread that used it last.
class StreamTimeline final : public Timeline {
public:
    /// Lets this thread's polls use the handle of a raw stream, unless that is null.
    class Visit {
    public:
        explicit Visit(StreamTimeline* timeline) noexcept;
        Visit(const Visit&) = delete;
        Visit& operator=(const Visit&) = delete;
        ~Visit();

    private:
        StreamTimeline* timeline_;
    };

    /// `green` is the green context whose default stream this is, if any.
    StreamTimeline(const Context& context, CUstream handle, CUcontext green = nullptr);

    /// A `Stream` keeps the handle valid from the first call to the second.
    void keep() noexcept;
    void letGo(bool destroying) noexcept;
    void closeUnlessKept() noexcept;

    /// Whether this thread used it last, and no fence is wanted.
    [[nodiscard]] bool undisturbed() const noexcept {
        return lastUser_.load(std::memory_order_relaxed) == thisThread() && !wantsFences();
    }

    /// Makes this thread the last user. True if another was.
    bool noteUser() noexcept;
    void noteCapture() noexcept { captured_ = true; }

    /// Calls `action(handle)` if this thread used it last, and it has a `Stream` that is capturing. False if the first
    /// no longer holds.
    bool ifCapturing(const std::function<void(CUstream)>& action);

    /// False where polls can record their own, or nobody has polled for long.
    [[nodiscard]] bool wantsFences() const noexcept { return fencesWanted_.load(std::memory_order_relaxed) > 0; }

    /// Whether even a call that frees nothing should record one.
    [[nodiscard]] bool owesFence() const noexcept { return wantsFences() && missed_.load(std::memory_order_relaxed); }

    /// Ends a call on this stream, with a fence if one is wanted. `raw` says that the call brought the handle.
    void afterCall(bool raw, bool freed) noexcept;

    /// Whether it had that handle, and is not known to be destroyed.
    [[nodiscard]] bool mayBe(CUstream handle);

    /// Calls `action(event)` with an event that serves the ticket, unless its work has ended. Where there can be
    /// none, it waits for all work.
    void withEvent(Ticket ticket, const std::function<void(CUevent)>& action);

    bool waitFor(const Fence& fence) override;

    /// Notes the work that is queued now as ended, once `wait` has returned.
    void finishBy(const std::function<void()>& wait);

    /// Forgets that fences have been missed.
    static void relax() noexcept;

    [[nodiscard]] const Context& context() const noexcept { return fences_.context(); }

    bool nameless = false; ///< It was adopted during a capture, so other timelines may stand for the same stream.

private:
    enum class Recorded : std::uint8_t { yes, notNow, cannot };

    Progress query(Ticket ticket) override;
    Progress progressTo(Ticket ticket, bool urgent);
    [[nodiscard]] bool mayTouch() const noexcept;
    Recorded record(Ticket upTo);
    Recorded recordUnlessHeldUp();
    void miss() noexcept;
    bool pauseEarnsFence() noexcept;

    CUstream handle_; ///< Valid only while `mayTouch`.
    CUcontext green_;
    std::atomic<const void*> lastUser_{nullptr};
    std::atomic<int> fencesWanted_{0}; ///< For so many more calls.
    std::atomic<std::uint64_t> lastFreeAt_{0};
    std::atomic<std::uint64_t> earned_{0}; ///< Fences for frees that nobody has asked about.
    std::atomic<bool> captured_{false};
    std::atomic<bool> missed_{false}; ///< A poll has found no fence since the last was recorded.

    std::mutex mutex_; ///< Guards the rest.
    std::atomic<int> keepers_; ///< It may be read without the mutex.
    const void* visitor_ = nullptr;
    bool destroyed_ = false;
    CUstream follower_ = nullptr; ///< Of the legacy stream. It dies with the context.
    EventFences fences_;
    StandIns standIns_;
};

} // namespace Mila::Dnn::Compute::Detail
