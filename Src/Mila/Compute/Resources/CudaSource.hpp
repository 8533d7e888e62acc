#pragma once

#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Cuda/SpareEvents.hpp>
#include <Mila/Compute/Platform/Limits.hpp>
#include <Mila/Compute/Pool/PageSource.hpp>
#include <Mila/Compute/Resources/Checking.hpp>

namespace Mila::Dnn::Compute::Detail {

/// A source of memory that belongs to one life of a device's context.
class CudaSource : public PageSource {
public:
    using PageSource::PageSource;

    /// Null while the source has no memory.
    [[nodiscard]] const Context* context() const noexcept { return binding_->load(std::memory_order_acquire); }
    [[nodiscard]] const std::atomic<const Context*>& binding() const noexcept { return *binding_; }
    void bind(const Context* context) noexcept { context_ = context; }

    /// For a region's source, before it is used: its context is always that of its parent's.
    void bindAs(const CudaSource& parent) noexcept { binding_ = parent.binding_; }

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

    /// CUDA's addresses are the process's.
    std::optional<std::size_t> addressRoom() override { return System::addressRoom(); }

protected:
    static constexpr std::size_t usualGranularity = 2 * mebibyte;

    /// The shape of a source whose `reserve` allocates.
    static Shape allocating(std::size_t capacity, std::size_t granularity = usualGranularity) {
        return {.layout = checking() ? Layout::exact : Layout::segments,
                .granularity = checking() ? 1 : granularity,
                .capacity = capacity,
                .releaseWaits = true,
                .lostInFork = true};
    }

    /// Counts a call, and makes the context current for it.
    ContextScope call() {
        countCalls();
        return ContextScope(*context());
    }

    /// Counts a call that frees something which dies with the context.
    template <class Release> void release(const Release& freeIt) noexcept {
        countCalls();
        context()->dispose(freeIt);
    }

private:
    std::atomic<const Context*> context_{nullptr};
    const std::atomic<const Context*>* binding_ = &context_;
};

/// Page-locked host memory that every device can reach.
std::unique_ptr<CudaSource> makePinnedSource(const CudaDeviceProps& props);

} // namespace Mila::Dnn::Compute::Detail
