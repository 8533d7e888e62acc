#pragma once

#include <Mila/Compute/Pool/Address.hpp>
#include <Mila/Compute/Pool/Timeline.hpp>

struct CUstream_st;

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define MILA_COMPUTE_NULL_STREAM 2 // cudaStreamPerThread
#else
#define MILA_COMPUTE_NULL_STREAM 1 // cudaStreamLegacy
#endif

namespace Mila::Dnn::Compute {

/// Names a stream in a call: a `Stream`, a raw `cudaStream_t`, or none.
///
/// With none, or with a `Stream` that has been destroyed, calls have the meaning of `cudaMalloc`
/// and `cudaFree`: they are ordered with all work.
class StreamRef {
public:
    StreamRef() = default;

    /// A raw handle. Null means the default stream that the calling file is compiled for.
    StreamRef(CUstream_st* handle, Address nullMeans = MILA_COMPUTE_NULL_STREAM) noexcept
        : handle_(handle != nullptr ? handle : static_cast<CUstream_st*>(Detail::toPointer(nullMeans))) {}

    /// The `cudaStream_t`; null for none.
    [[nodiscard]] CUstream_st* get() const noexcept { return handle_; }

    /// Null unless this names a `Stream` that takes the fast path.
    [[nodiscard]] Timeline* timeline() const noexcept { return timeline_.get(); }

    /// Whether this names a stream that still exists, as far as the library can know.
    [[nodiscard]] bool usable() const noexcept { return handle_ != nullptr && !(timeline_ && timeline_->closed()); }

    /// What to keep for a later free. A raw handle may be gone by then, so it becomes none.
    [[nodiscard]] StreamRef lasting() const noexcept { return timeline_ ? *this : StreamRef(); }

    bool operator==(const StreamRef& other) const noexcept {
        return handle_ == other.handle_ && timeline() == other.timeline();
    }

private:
    friend class Stream;

    std::shared_ptr<Timeline> timeline_;
    CUstream_st* handle_ = nullptr;
};

} // namespace Mila::Dnn::Compute

#undef MILA_COMPUTE_NULL_STREAM
