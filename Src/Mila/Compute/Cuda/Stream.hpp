#pragma once

#include <Mila/Compute/Cuda/CudaError.hpp>
#include <Mila/Compute/Cuda/StreamRef.hpp>

#include <functional>
#include <utility>

struct CUevent_st;

namespace Mila::Dnn::Compute {
namespace Detail {

struct Context;

/// Waits for the stream's work, or for all work if it names none or a stream that is gone.
void synchronize(const StreamRef& stream, int device);

/// The device of a `Stream`, and for any other the current one.
int deviceOfStream(const StreamRef& stream);

/// The device that holds CUDA memory.
int deviceOf(const void* pointer);

/// For destructors: waits for all work, if that can be done.
void awaitAllWork() noexcept;

/// Makes later work on `second` wait for what is queued on `first`. Default streams are those of `device`.
void orderStreams(const StreamRef& first, const StreamRef& second, int device);

/// As `announceCapture`, for graphs that never run at once: all that are captured with one `memory` reuse each
/// other's freed blocks. It starts as null, and must be kept for as long as they can be launched.
/// `belongs` tells the streams of this capture.
[[nodiscard]] std::shared_ptr<void> announceSharedCapture(std::shared_ptr<void>& memory,
                                                          std::function<bool(CUstream_st*)> belongs);

/// Makes the device current until the result is destroyed.
[[nodiscard]] std::shared_ptr<void> bindDevice(int device);

} // namespace Detail

/// This thread's current device, which is the default wherever an ordinal may be given. It makes no context.
int currentDevice();

/// Keep the result over a capture by code that does not link `Mila::Compute`, since the pools cannot see
/// that begin. Keep it no longer: meanwhile, memory cannot change streams.
[[nodiscard]] std::shared_ptr<void> announceCapture();

/// An owning CUDA event.
class Event {
public:
    /// Timing makes an event slower, so only one that is `timed` can give `millisecondsSince`.
    explicit Event(int device = currentDevice(), bool timed = false);
    Event(Event&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)), context_(other.context_) {}

    Event& operator=(Event other) noexcept {
        std::swap(handle_, other.handle_);
        std::swap(context_, other.context_);
        return *this;
    }

    ~Event();

    /// Marks the work that is queued on the stream now. `ready` asks whether it has ended, and `synchronize` waits.
    void record(const StreamRef& stream);
    [[nodiscard]] bool ready() const;
    void synchronize() const;
    [[nodiscard]] float millisecondsSince(const Event& start) const;

    /// The `cudaEvent_t`.
    [[nodiscard]] CUevent_st* get() const noexcept { return handle_; }

private:
    CUevent_st* handle_ = nullptr;
    const Detail::Context* context_;
};

/// A CUDA stream that the pools reach without a CUDA call. It may be destroyed while it is busy,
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
    Stream(CUstream_st* handle, const Detail::Context& context);

    StreamRef ref_;
    const Detail::Context* context_;
    bool owned_ = false;
};

} // namespace Mila::Dnn::Compute
