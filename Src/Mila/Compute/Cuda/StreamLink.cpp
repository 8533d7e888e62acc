#include <Mila/Compute/Cuda/StreamLink.hpp>
#include <Mila/Compute/Cuda/StreamTimeline.hpp>

namespace Mila::Dnn::Compute::Detail {

StreamLink::StreamLink(CUstream_st* handle, const Context& context, std::shared_ptr<Timeline> timeline)
    : timeline_(std::move(timeline)), handle_(handle), context_(&context), driver_(&driver()),
      notReset_([](const Context& own) { return own.notReset(); }) {}

bool StreamLink::direct(const Context* memory) const noexcept {
    if (!context_->notReset() || (memory != context_ && (memory == nullptr || !memory->notReset()))) [[unlikely]] {
        return false;
    }
    if (handle_ == CU_STREAM_LEGACY) { // It cannot be captured, but under a green context it is another stream.
        CUcontext current = nullptr;
        driver_->CtxGetCurrent(&current);
        return open() && (current == context_->handle || current == nullptr);
    }

    CUstreamCaptureStatus status{};
    return open() && static_cast<const StreamTimeline&>(*timeline_).undisturbed() &&
           driver_->StreamIsCapturing(handle_, &status) == CUDA_SUCCESS && status == CU_STREAM_CAPTURE_STATUS_NONE;
}

void StreamLink::close() noexcept {
    if (open_ = false; !forked()) { // Where a lost thread may hold the lock.
        const BiasedLock::Guard callsHaveEnded(lock_);
    }
}

} // namespace Mila::Dnn::Compute::Detail
