#pragma once

#include <Mila/Compute/Cuda/Event.hpp>
#include <Mila/Compute/Cuda/Graphs.hpp>
#include <Mila/Compute/Cuda/HelperStream.hpp>
#include <Mila/Compute/Cuda/StreamTimeline.hpp>

namespace Mila::Dnn::Compute::Detail {

/// Which captures a thread is in. A call that names a stream asks that, but one without has nothing to ask.
class Captures {
public:
    static constexpr const char* processName = "Captures";

    /// The timeline for a call on a stream that is capturing. `own` is that of its `Stream`, if it has one.
    /// Null if the capture has failed before this thread's first such call.
    std::shared_ptr<Timeline> enter(CUstream stream, StreamTimeline* own, bool guessed = false);

    /// Makes this thread the last user of a `Stream`.
    static void noteUser(StreamTimeline& timeline) noexcept;

    /// The open captures in which this thread has named a stream, or else those of the `Stream`s that it used last.
    std::vector<std::shared_ptr<Timeline>> ofThisThread();

    /// Whether there is one of the first kind. The others may be another thread's.
    bool namedByThisThread();

    /// Fails this thread's own captures, as `cudaMalloc` would, and says whether there were any. CUDA has no gentler
    /// way to tell. Other threads' captures, and those that allow `cudaMalloc`, are left alone.
    static bool failOwn() noexcept;

    /// Fails the stream's capture, so that no graph comes of it.
    static void fail(CUstream stream) noexcept;

private:
    /// A stream that joins a capture and adds nothing. Unlike a raw handle, it can still be asked afterwards.
    struct Witness {
        explicit Witness(const Context& context) : stream(context), joined(context.device) {}

        HelperStream stream;
        Event joined;
        std::thread::id thread;
        bool guessed = false; ///< That thread has not named the stream during the capture.
        cuuint64_t capture = 0;
        CUstream named = nullptr; ///< Only for comparing.
        std::weak_ptr<Timeline> timeline;
    };

    void witness(const CaptureInfo& capture, const std::shared_ptr<Timeline>& timeline, bool guessed);
    void dismissWitnesses();

    std::atomic<bool> anyOpen_{false};
    std::mutex mutex_;
    std::list<Witness> open_;
    std::list<Witness> idle_;
};

} // namespace Mila::Dnn::Compute::Detail
