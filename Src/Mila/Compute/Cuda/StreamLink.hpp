#pragma once

#include <Mila/Compute/Platform/BiasedLock.hpp>
#include <Mila/Compute/Platform/Compiler.hpp>
#include <Mila/Compute/Pool/Address.hpp>
#include <Mila/Compute/Pool/Timeline.hpp>

#include <optional>

struct CUstream_st;

namespace Mila::Dnn::Compute::Detail {

struct Context;
struct Driver;

/// What a `Stream` shares with the references to it, which may outlive it on any thread.
class StreamLink {
public:
    /// Keeps the handle valid for the question of a fast path.
    class Question {
    public:
        [[MILA_COMPUTE_INLINE]] Question(StreamLink& link, const Context* memory) noexcept
            : link_(&link), memory_(memory) {
            if (toAddress(link.handle_) != legacyHandle) { // Which is always valid, and which threads share.
                handleStays_.emplace(link.lock_);
            }
        }

        /// Whether a call on memory of that context may go straight to the timeline's lane: the stream exists and is
        /// not capturing, no device was reset, and no fence is wanted. It takes no lock of the driver's.
        [[MILA_COMPUTE_INLINE]] bool operator()() const noexcept { return link_->direct(memory_); }

    private:
        static constexpr Address legacyHandle = 1;

        const StreamLink* link_;
        const Context* memory_;
        std::optional<BiasedLock::Guard> handleStays_;
    };

    StreamLink(CUstream_st* handle, const Context& context, std::shared_ptr<Timeline> timeline);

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
    [[nodiscard]] bool direct(const Context* memory) const noexcept;

    std::shared_ptr<Timeline> timeline_;
    CUstream_st* handle_;
    const Context* context_;
    const Driver* driver_;
    bool (*notReset_)(const Context&); ///< By pointer, so that code for the CPU alone links without CUDA.
    std::atomic<bool> open_{true};
    BiasedLock lock_;
};

} // namespace Mila::Dnn::Compute::Detail
