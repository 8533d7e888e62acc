#pragma once

#include <Mila/Compute/Cuda/CurrentDevice.hpp>
#include <Mila/Compute/Cuda/StreamRef.hpp>

#include <utility>

struct CUevent_st;

namespace Mila::Dnn::Compute {
class Event;

namespace Detail {

struct Context;

/// Makes later work on the stream, which is of that context, wait for the event.
void waitForEvent(const StreamRef& stream, const Context& context, const Event& event);

/// Has the pools learn when the work that is queued on the stream now has ended, however much follows it.
void recordFence(CUstream_st* stream);

} // namespace Detail

/// An owning CUDA event. When a `Stream` waits for it, the pools learn that memory which was freed before it may serve
/// that stream.
class Event {
public:
    /// Timing makes an event slower, so only one that is `timed` can give `millisecondsSince`.
    explicit Event(int device = currentDevice(), bool timed = false);
    Event(Event&& other) noexcept
        : handle_(std::exchange(other.handle_, nullptr)), context_(other.context_),
          meaning_(std::move(other.meaning_)) {}

    Event& operator=(Event other) noexcept {
        std::swap(handle_, other.handle_);
        std::swap(context_, other.context_);
        std::swap(meaning_, other.meaning_);
        return *this;
    }

    ~Event();

    /// Marks the work that is queued on the stream now. `ready` asks whether it has ended, and `synchronize` waits.
    void record(const StreamRef& stream);
    [[nodiscard]] bool ready() const;
    void synchronize() const;
    [[nodiscard]] float millisecondsSince(const Event& start) const;

    /// The `cudaEvent_t`. Other code could record it elsewhere, so the pools learn nothing from this event afterwards.
    [[nodiscard]] CUevent_st* get() const noexcept {
        if (meaning_) {
            meaning_->handleIsOut = true;
        }
        return handle_;
    }

private:
    friend void Detail::waitForEvent(const StreamRef& stream, const Detail::Context& context, const Event& event);

    /// If `call` finds that the event has completed, the pools learn that its work has ended.
    template <class Call> bool learnFrom(const Call& call) const;

    /// What the event stands for.
    struct Meaning {
        std::mutex mutex; ///< Held over a record or a wait, so that the mark is that of the record which the wait sees.
        std::optional<Timeline::Mark> mark;
        std::uint64_t records = 0;
        std::atomic<bool> handleIsOut{false};
    };

    CUevent_st* handle_ = nullptr;
    const Detail::Context* context_;
    std::unique_ptr<Meaning> meaning_ = std::make_unique<Meaning>();
};

} // namespace Mila::Dnn::Compute
