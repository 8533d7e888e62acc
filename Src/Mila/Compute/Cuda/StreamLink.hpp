#pragma once

#include <Mila/Compute/Platform/BiasedLock.hpp>
#include <Mila/Compute/Pool/Timeline.hpp>

struct CUstream_st;

namespace Mila::Dnn::Compute::Detail {

struct Context;
struct Driver;

/// What a `Stream` shares with the references to it, which may outlive it on any thread.
class StreamLink {
public:
    StreamLink(CUstream_st* handle, const Context& context, std::shared_ptr<Timeline> timeline);

    /// Whether a call on memory of the context `memory` may go straight to the timeline's lane: the stream exists and
    /// is not capturing, no device was reset, and no fence is wanted. It takes no lock of the driver's.
    [[nodiscard]] bool direct(const Context* memory) noexcept;

    /// The handle stays valid while this is held, if the link is open.
    [[nodiscard]] BiasedLock& lock() noexcept { return lock_; }

    /// False once the `Stream` is gone.
    [[nodiscard]] bool open() const noexcept { return open_.load(std::memory_order_relaxed); }
    void close() noexcept;

    /// Whether it is open, and the stream has not been lost to a reset.
    [[nodiscard]] bool usable() const noexcept { return open() && notReset_(*context_); }

    [[nodiscard]] Timeline& timeline() const noexcept { return *timeline_; }
    [[nodiscard]] const Context& context() const noexcept { return *context_; }

private:
    std::shared_ptr<Timeline> timeline_;
    CUstream_st* handle_;
    const Context* context_;
    const Driver* driver_;
    bool (*notReset_)(const Context&); ///< By pointer, so that code for the CPU alone links without CUDA.
    std::atomic<bool> open_{true};
    BiasedLock lock_;
};

} // namespace Mila::Dnn::Compute::Detail
