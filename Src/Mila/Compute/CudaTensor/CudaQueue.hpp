#pragma once

#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Cuda/Stream.hpp>

namespace Mila::Dnn::Compute::Detail {

/// Where a transfer is queued. Without a stream it follows all earlier work, and `finish` waits for it.
class CudaQueue {
public:
    CudaQueue(const StreamRef& stream, const void* cudaMemory);

    const Driver* operator->() const noexcept { return scope_.operator->(); }
    [[nodiscard]] CUstream get() const noexcept { return handle_; }

    /// Whether the call has no stream, and may wait for all work.
    [[nodiscard]] bool blocking() const noexcept { return blocking_; }

    void wait() const { check(scope_->StreamSynchronize(handle_), "cuStreamSynchronize"); }

    void finish() const {
        if (blocking_) {
            wait();
        }
    }

    /// Throws `std::logic_error` if the stream is capturing.
    void refuseCapture() const;

    /// The stream's context. Throws `std::invalid_argument` unless that is a primary one.
    [[nodiscard]] const Context& ownContext() const { return known_ != nullptr ? *known_ : Context::of(handle_); }

    /// The same. Null unless that is current, and a primary one.
    [[nodiscard]] const Context* context() const;

private:
    bool blocking_;
    const Context* known_; ///< Null for a raw handle.
    CUstream handle_;
    ContextScope scope_;
};

} // namespace Mila::Dnn::Compute::Detail
