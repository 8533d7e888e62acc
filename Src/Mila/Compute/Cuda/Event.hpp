#pragma once

#include <Mila/Compute/Cuda/CurrentDevice.hpp>
#include <Mila/Compute/Cuda/StreamRef.hpp>

#include <utility>

struct CUevent_st;

namespace Mila::Dnn::Compute {
namespace Detail {
struct Context;
}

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

} // namespace Mila::Dnn::Compute
