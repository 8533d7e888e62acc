#pragma once

#include <Mila/Compute/Cuda/Stream.hpp>
#include <Mila/Compute/Cuda/StreamTimeline.hpp>

namespace Mila::Dnn::Compute::Detail {

/// Where a transfer is queued. Without a stream it follows all earlier work, and `finish` waits for it.
class CudaQueue {
public:
    CudaQueue(const StreamRef& stream, const void* cudaMemory)
        : blocking_(!stream.usable()), handle_(blocking_ ? CU_STREAM_LEGACY : stream.get()),
          timeline_(blocking_ ? nullptr : StreamTimeline::of(stream)), scope_(contextFor(cudaMemory)) {
        if (blocking_) {
            synchronize({}, 0);
        }
    }

    const Driver* operator->() const noexcept { return scope_.operator->(); }
    [[nodiscard]] CUstream get() const noexcept { return handle_; }
    void wait() const { check(scope_->StreamSynchronize(handle_), "cuStreamSynchronize"); }

    void finish() const {
        if (blocking_) {
            wait();
        }
    }

    void refuseCapture() const {
        if (capturing(handle_)) {
            throw std::logic_error("a graph cannot hold a copy of pageable memory or of a file: use pinned memory");
        }
    }

    /// The stream's context. Null unless that is current, and a primary one.
    [[nodiscard]] const Context* context() const {
        if (timeline_ != nullptr) {
            return &timeline_->context();
        }
        const Context* own = Context::find(handle_);
        return own != nullptr && own->handle == Context::current() ? own : nullptr;
    }

private:
    [[nodiscard]] CUcontext contextFor(const void* cudaMemory) const {
        if (timeline_ != nullptr) {
            return timeline_->context().handle;
        }
        CUcontext current = blocking_ ? nullptr : Context::current();
        return current != nullptr ? current : Context::primary(deviceOf(cudaMemory)).handle;
    }

    bool blocking_;
    CUstream handle_;
    const StreamTimeline* timeline_;
    ContextScope scope_;
};

} // namespace Mila::Dnn::Compute::Detail
