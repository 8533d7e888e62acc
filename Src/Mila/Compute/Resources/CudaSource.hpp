#pragma once

#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Cuda/SpareEvents.hpp>
#include <Mila/Compute/Pool/PageSource.hpp>
#include <Mila/Compute/Resources/Checking.hpp>

namespace Mila::Dnn::Compute::Detail {

/// A source of memory that belongs to one life of a device's context.
class CudaSource : public PageSource {
public:
    using PageSource::PageSource;

    /// Null while the source has no memory.
    [[nodiscard]] const Context* context() const noexcept { return context_.load(std::memory_order_acquire); }
    void bind(const Context* context) noexcept { context_ = context; }

    /// Lets kernels on another device reach the memory, where they cannot already.
    virtual void allowPeer(int /*peer*/) {}

    void tidy() noexcept override {
        processWide<SpareEvents>().destroyAll();
        retryDisposals();
    }

    std::optional<std::size_t> freeBytes() override {
        std::size_t free = 0;
        std::size_t total = 0;
        const bool known = context() != nullptr && ContextScope(*context())->MemGetInfo(&free, &total) == CUDA_SUCCESS;
        return known ? std::optional(free) : std::nullopt;
    }

protected:
    /// The shape of a source whose `reserve` allocates.
    static Shape allocating(std::size_t capacity) {
        return checking() ? Shape{Layout::exact, 1, capacity} : Shape{Layout::segments, 2 * mebibyte, capacity};
    }

    /// Counts a call, and makes the context current for it.
    ContextScope call() {
        countCalls();
        return ContextScope(*context());
    }

    /// Counts a call that frees something which dies with the context.
    void release(std::function<CUresult()> freeIt) noexcept {
        countCalls();
        context()->dispose(std::move(freeIt));
    }

private:
    std::atomic<const Context*> context_{nullptr};
};

/// Page-locked host memory that every device can reach.
std::unique_ptr<CudaSource> makePinnedSource(const CudaDeviceProps& props);

} // namespace Mila::Dnn::Compute::Detail
