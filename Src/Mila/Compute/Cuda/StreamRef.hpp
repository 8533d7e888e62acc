#pragma once

#include <Mila/Compute/Cuda/StreamLink.hpp>
#include <Mila/Compute/Pool/Address.hpp>

// What a null stream means depends on a macro of the calling file, and no macro reaches into a module. So `StreamRef`
// looks at its caller's declarations: these two, which the modules leave out, or else those of CUDA's own headers.
#ifndef MILA_COMPUTE_IN_MODULE
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
void milaComputeNullIsPerThread(CUstream_st*);
#else
void milaComputeNullIsLegacy(CUstream_st*);
#endif
#endif

namespace Mila::Dnn::Compute {

/// Names a stream in a call: a `Stream`, a raw `cudaStream_t`, or none.
///
/// With none, or with a `Stream` that has been destroyed, calls have the meaning of `cudaMalloc`
/// and `cudaFree`: they are ordered with all work.
class StreamRef {
public:
    StreamRef() = default;

/// A raw handle. Null means the default stream that the calling file is compiled for. Where that file sees no
/// header of CUDA's or of this library's, the call is made safe for both.
#if defined(__CUDACC__) && defined(CUDA_API_PER_THREAD_DEFAULT_STREAM) // nvcc neither imports nor can look so.
    template <class Handle = CUstream_st*, bool PerThread = true, bool Legacy = false>
#elif defined(__CUDACC__)
    template <class Handle = CUstream_st*, bool PerThread = false, bool Legacy = true>
#else
    template <class Handle = CUstream_st*, bool PerThread = (requires(Handle h) { milaComputeNullIsPerThread(h); } ||
                                requires(Handle h) { cudaStreamQuery_ptsz(h); } ||
                                requires(Handle h) { cuStreamQuery_ptsz(h); }),
              bool Legacy = (requires(Handle h) { milaComputeNullIsLegacy(h); } ||
                             requires(Handle h) { cudaStreamQuery(h); } || requires(Handle h) { cuStreamQuery(h); })>
#endif
    StreamRef(CUstream_st* handle) noexcept
        : handle_(handle != nullptr ? handle : static_cast<CUstream_st*>(Detail::toPointer(PerThread ? 2 : 1))),
          eitherDefault_(handle == nullptr && !PerThread && !Legacy) {
    }

    /// The `cudaStream_t`; null for none.
    [[nodiscard]] CUstream_st* get() const noexcept { return handle_; }

    /// Whether this is the legacy stream, but may have been meant as the per-thread one.
    [[nodiscard]] bool eitherDefault() const noexcept { return eitherDefault_; }

    /// Both are null unless this names a `Stream` that takes the fast path.
    [[nodiscard]] Detail::StreamLink* link() const noexcept { return link_.get(); }
    [[nodiscard]] Timeline* timeline() const noexcept { return link_ ? &link_->timeline() : nullptr; }

    /// Whether this names a stream that still exists, as far as the library can know.
    [[nodiscard]] bool usable() const noexcept { return link_ ? link_->usable() : handle_ != nullptr; }

    /// What to keep for a later free. A raw handle may be gone by then, so it becomes none.
    [[nodiscard]] StreamRef lasting() const noexcept { return link_ ? *this : StreamRef(); }

    bool operator==(const StreamRef& other) const noexcept { return handle_ == other.handle_ && link_ == other.link_; }

private:
    friend class Stream;

    std::shared_ptr<Detail::StreamLink> link_;
    CUstream_st* handle_ = nullptr;
    bool eitherDefault_ = false;
};

namespace Detail {

/// Where work for the stream is queued. The legacy stream is ordered with more, but only the other can be captured.
CUstream_st* queueOf(const StreamRef& stream);

} // namespace Detail
} // namespace Mila::Dnn::Compute
