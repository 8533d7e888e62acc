#pragma once

#include <Mila/Compute/Cuda/Captures.hpp>
#include <Mila/Compute/Cuda/EventFences.hpp>
#include <Mila/Compute/Cuda/StreamRef.hpp>

#include <optional>

namespace Mila::Dnn::Compute::Detail {

/// Whether work that is queued on the stream now would go into a graph.
bool capturing(CUstream handle);

/// The work of one CUDA stream.
///
/// With a handle, it records a fence when someone polls. A raw stream's handle may be destroyed at
/// any time and so is not kept: its fences are recorded during the calls that bring it, and `AllWork`
/// stands in for any that is missing.
class StreamTimeline final : public Timeline {
public:
    /// What a call on a stream must be ordered with.
    struct Resolved {
        std::shared_ptr<Timeline> timeline; ///< Null where only `AllWork` is safe.
        StreamTimeline* raw = nullptr; ///< The same, if it is a raw stream's.
        Captures::Note capture; ///< Keeps fences out of the capture while it lives.
    };

    /// Null unless it names a `Stream` that takes the fast path.
    static StreamTimeline* of(const StreamRef& stream) noexcept {
        return static_cast<StreamTimeline*>(stream.timeline());
    }

    /// The default streams' handles mean those of `context`, if that is current.
    static Resolved resolve(const StreamRef& stream, const Context& context);

    /// The same for a raw stream that this thread has resolved lately, and that is not capturing; else null.
    /// It takes no lock, nor do the driver's calls that it makes.
    static StreamTimeline* recent(CUstream handle, const Context& context) noexcept;

    /// A timeline that keeps the handle, which must stay valid until `detach`.
    static std::shared_ptr<StreamTimeline> attach(CUstream handle, const Context& context);

    /// Records the fences that a capture on this stream, or for null on any, will rule out. Memory that is
    /// free now can then serve it.
    static void beforeCapture(CUstream handle);

    /// Makes the work that is queued on `later` from now on wait for the fence.
    static void order(const Fence& earlier, CUstream later, const Context& context);

    /// Closes the timelines of streams that a reset destroyed.
    static void afterReset() noexcept;

    StreamTimeline(CUstream handle, const Context& context) noexcept : handle_(handle), fences_(context) {}

    /// Records a last fence and forgets the handle.
    void detach() noexcept;

    /// False once nobody has polled it for long. A missing fence only makes the next poll slower.
    [[nodiscard]] bool wantsFence() const noexcept;

    /// Records a fence on `handle`, which is this stream, if one is wanted.
    void fence(CUstream handle) noexcept;

    [[nodiscard]] const Context& context() const noexcept { return fences_.context(); }

private:
    static std::optional<Resolved> resolveCapture(CUstream handle);
    Progress query(Ticket ticket) override;
    CUresult record(CUstream handle, Ticket ticket);
    Progress pollStandIn(Ticket ticket);

    static constexpr int fencesAfterInterest = 256;

    std::atomic<int> fencesWanted_{fencesAfterInterest};
    std::mutex mutex_;
    CUstream handle_;
    EventFences fences_;
    std::optional<std::pair<Ticket, Ticket>> standIn_; ///< A ticket here, and the one of `AllWork` that serves it.
};

} // namespace Mila::Dnn::Compute::Detail
