#pragma once

#include <Mila/Compute/Cuda/CudaError.hpp>
#include <Mila/Compute/Cuda/Event.hpp>

namespace Mila::Dnn::Compute {
namespace Detail {

/// Waits for the stream's work, or for all work if it names none or a stream that is gone. That throws
/// `std::logic_error` on a thread that is capturing.
void synchronize(const StreamRef& stream, int device);

/// The device of a `Stream`, and for any other the current one.
int deviceOfStream(const StreamRef& stream);

/// For destructors: waits for all work, if that can be done.
void awaitAllWork() noexcept;

/// Makes later work on `second` wait for what is queued on `first`. Default streams are those of `device`.
void orderStreams(const StreamRef& first, const StreamRef& second, int device);

} // namespace Detail

/// A CUDA stream that the pools reach without a lock or an event. It may be destroyed while it is busy,
/// and before the blocks that were made on it.
class Stream {
public:
    /// A new non-blocking stream.
    explicit Stream(int device = currentDevice(), int priority = 0);

    /// Brings a raw handle onto the fast path, without owning it. The handle must outlive the result.
    /// `device` says whose default stream is meant; any other handle knows its device.
    static Stream adopt(const StreamRef& handle, int device = currentDevice());

    Stream(Stream&& other) noexcept
        : ref_(std::exchange(other.ref_, {})), context_(other.context_), owned_(std::exchange(other.owned_, false)) {}

    Stream& operator=(Stream other) noexcept {
        std::swap(ref_, other.ref_);
        std::swap(context_, other.context_);
        std::swap(owned_, other.owned_);
        return *this;
    }

    ~Stream();

    operator const StreamRef&() const noexcept { return ref_; }

    /// The `cudaStream_t`.
    [[nodiscard]] CUstream_st* get() const noexcept { return ref_.get(); }
    [[nodiscard]] int device() const noexcept;

    /// Waits for the work that is queued now.
    void synchronize() const { Detail::synchronize(ref_, device()); }

    /// Makes later work on this stream wait for the event.
    void wait(const Event& event) const;

private:
    void link();
    Stream(StreamRef handle, const Detail::Context& context, bool owned) noexcept
        : ref_(std::move(handle)), context_(&context), owned_(owned) {}

    StreamRef ref_;
    const Detail::Context* context_;
    bool owned_ = false;
};

} // namespace Mila::Dnn::Compute
