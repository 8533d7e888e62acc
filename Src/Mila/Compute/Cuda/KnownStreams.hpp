#pragma once

#include <Mila/Compute/Cuda/StreamTimeline.hpp>

#include <deque>
#include <unordered_map>

namespace Mila::Dnn::Compute::Detail {

/// Finds the timeline of a handle. It goes by CUDA's id for the stream, which, unlike the handle, is never given to
/// another. A stream that is capturing does not tell its id.
class KnownStreams {
public:
    static constexpr const char* processName = "KnownStreams";

    KnownStreams();

    /// For a `Stream`, which may be capturing. A default stream is that of `context`.
    std::shared_ptr<StreamTimeline> forKeeping(CUstream handle, const Context& context);

    /// For a raw handle that is not capturing. A default stream is that of the current context.
    std::shared_ptr<StreamTimeline> find(CUstream handle);

    /// The same for one that this thread has found lately, if it is not capturing and `context` is the one that default
    /// streams mean; else null. It takes no lock, nor do the driver's calls that it makes.
    static StreamTimeline* recent(CUstream handle, const Context& context) noexcept;

    /// For a raw handle that is capturing: a timeline that covers what it had queued before.
    static std::shared_ptr<Timeline> beforeCapture(CUstream handle);

    /// What the streams of this context have queued now.
    std::vector<Fence> fences(const Context& context);

private:
    using Id = unsigned long long;

    std::shared_ptr<StreamTimeline> withId(Id id, CUstream handle, const Context* context, CUcontext green);
    void closeDead();

    std::mutex mutex_; ///< Never held over a driver call that takes a lock.
    std::unordered_map<Id, std::weak_ptr<StreamTimeline>> all_;
    std::size_t pruneAt_ = 0;
    std::deque<std::shared_ptr<StreamTimeline>> raw_; ///< Those that count as open, oldest first.
};

} // namespace Mila::Dnn::Compute::Detail
