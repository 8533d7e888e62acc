#pragma once

#include <Mila/Compute/Cuda/StreamRef.hpp>
#include <Mila/Compute/Cuda/StreamTimeline.hpp>

namespace Mila::Dnn::Compute::Detail {

/// Where the work of a call on a stream goes at this moment.
struct ResolvedStream {
    /// Null for no stream, or one that is gone. A raw default stream is that of `defaults`.
    static std::optional<ResolvedStream> of(const StreamRef& stream, const Context& defaults);

    /// Makes the work that is queued from now on wait for the fence, on the device.
    void follow(const Fence& earlier) const;

    /// Ends the call, with a fence if one is wanted.
    void afterCall(bool freed) const noexcept {
        if (stream != nullptr) {
            stream->afterCall(raw, freed);
        }
    }

    [[nodiscard]] StreamTimeline* rawTimeline() const noexcept { return raw ? stream : nullptr; }

    std::shared_ptr<Timeline> timeline;
    StreamTimeline* stream = nullptr; ///< The same, unless it is capturing.
    const Context* context = nullptr;
    CUstream handle = nullptr;
    bool raw = false; ///< No `Stream` keeps the handle.
};

} // namespace Mila::Dnn::Compute::Detail
