// All that differs between PyTorch's releases. The plug-in is written for the oldest, and each class here adds to one
// of its classes what later releases ask for.
#pragma once

#include "History.hpp"

#include <ATen/core/CachingHostAllocator.h>
#include <torch/headeronly/version.h>

#define MILA_COMPUTE_TORCH (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR)
#if MILA_COMPUTE_TORCH < 211
#error "MilaCompute needs PyTorch 2.11 or later"
#endif

namespace Mila::Python::ThisVersion {

template <class Base> class DeviceAllocator final : public Base {
public:
#if MILA_COMPUTE_TORCH >= 212
    Stack getContextForPointer(const void* pointer) override {
        const auto allocation = this->books().ledger.find(pointer);
        return allocation && allocation->extras ? allocation->extras->stack : nullptr;
    }

    /// The pool always refuses before it maps, so with that option every failure is a rejection.
    void attachOomRejectionObserver(Torch::OomRejectionObserver observer) override {
        this->attachOutOfMemoryObserver(
            [this, observer](std::int64_t index, std::size_t bytes, auto /*total*/, auto /*free*/) {
                if (auto& device = this->at(static_cast<int>(index));
                    Torch::CUDAAllocatorConfig::throw_on_cudamalloc_oom()) {
                    observer(index, bytes, static_cast<std::size_t>(device.statistics().reserved_bytes.front().current),
                             device.totalBytes());
                }
            });
    }

    Torch::DeviceStats getDeviceStats(DeviceIndex device) override {
        Torch::DeviceStats stats = Base::getDeviceStats(device);
        stats.num_oom_rejections = Torch::CUDAAllocatorConfig::throw_on_cudamalloc_oom() ? stats.num_ooms : 0;
#if MILA_COMPUTE_TORCH >= 213
        for (const auto& [pool, size] : this->at(device).poolFigures()) {
            stats.reserved_bytes_by_private_pools[pool].front() = size.held;
        }
#endif
        return stats;
    }
#endif

#if MILA_COMPUTE_TORCH >= 213
    void markCaptureBegin(DeviceIndex device) override { this->books().native->markCaptureBegin(device); }
    void markCaptureEnd(DeviceIndex device) override { this->books().native->markCaptureEnd(device); }

    c10::DataPtr allocateWithAddress(std::size_t bytes, void* pointer) override {
        return this->allocateAt(
            pointer, bytes, [=](Torch::CUDAAllocator& native) { return native.allocateWithAddress(bytes, pointer); });
    }
#endif

#if MILA_COMPUTE_TORCH >= 214
    bool supportsUserMetadata() override { return true; }

    void annotateMemory(const void* pointer, const std::string& note) override {
        History& history = this->books().history;
        const History::Call call(history, History::Level::ALLOC);
        const auto allocation = this->live(pointer);
        history.add(History::Entry::ANNOTATE, allocation.device, {Detail::toAddress(pointer), allocation.bytes},
                    allocation.stream.handle(), allocation.pool(), &note);
    }
#endif

#if MILA_COMPUTE_TORCH >= 216
    bool isCaptureContext(DeviceIndex device) override { return this->books().native->isCaptureContext(device); }

    /// Only PyTorch's own allocator can lay its segments out again.
    void restoreExpandableSegment(DeviceIndex device, cudaStream_t stream, MempoolId_t pool, bool small,
                                  std::size_t address, std::size_t reservedBytes, std::size_t pageBytes,
                                  Torch::Expandable_Segments_Handle_Type handles,
                                  const std::vector<std::pair<std::size_t, std::size_t>>& mapped) override {
        if (pool != defaultPool) {
            this->at(device).pools().makeNative(pool);
        }
        this->books().native->restoreExpandableSegment(device, stream, pool, small, address, reservedBytes, pageBytes,
                                                       handles, mapped);
    }
#endif
};

template <class Base> class HostAllocator final : public Base {
public:
    explicit HostAllocator(at::HostAllocator& native) : Base(native) {}

#if MILA_COMPUTE_TORCH >= 213
    bool leavesToNative(std::size_t bytes) override {
        return hostPoolRoutes() != 0 ||
               bytes > c10::CachingAllocator::AcceleratorAllocatorConfig::pinned_max_cached_size() ||
               Base::leavesToNative(bytes);
    }
#endif

#if MILA_COMPUTE_TORCH >= 214
    void record_history(bool enabled, Torch::CreateContextFn gather, std::size_t mostEntries, History::Level level,
                        bool clear) override {
        this->native().record_history(enabled, gather, mostEntries, level, clear);
        this->history().configure({enabled, gather, mostEntries, level}, clear);
    }

    [[nodiscard]] bool is_history_enabled() const override { return this->history().enabled(); }

    /// There a segment is one block.
    std::vector<at::HostSegmentInfo> get_segments() override {
        auto found = this->native().get_segments();
        auto live = this->liveBlocks();
        for (const auto& segment : this->segments()) {
            for (const auto& block : segment.blocks) {
                const bool used = block.requested.has_value();
                at::HostSegmentInfo& info = found.emplace_back();
                info.address = block.address;
                info.size = block.size;
                info.allocated = info.active = used;
                info.context_when_allocated = live[block.address].stack;
#if MILA_COMPUTE_TORCH >= 216
                info.requested_size = block.requested.value_or(0);
#endif
            }
        }
        return found;
    }

    std::vector<History::Entry> get_traces() override {
        auto entries = this->native().get_traces();
        std::ranges::move(this->history().entries(0), std::back_inserter(entries));
        std::ranges::stable_sort(entries, {}, [](const History::Entry& entry) { return entry.time_.t_; });
        return entries;
    }

    void record_external_register(void* pointer, std::size_t bytes) override {
        this->native().record_external_register(pointer, bytes);
    }

    void record_external_unregister(void* pointer) override { this->native().record_external_unregister(pointer); }
#endif

#if MILA_COMPUTE_TORCH >= 216
    void create_pool(MempoolId_t pool) override { this->native().create_pool(pool); }
    int get_pool_use_count(MempoolId_t pool) override { return this->native().get_pool_use_count(pool); }
    bool retain_pool(MempoolId_t pool) override { return this->native().retain_pool(pool); }
    bool is_host_mem_pool(MempoolId_t pool) override { return this->native().is_host_mem_pool(pool); }

    void begin_allocate_current_thread_to_pool(MempoolId_t pool) override {
        this->native().begin_allocate_current_thread_to_pool(pool);
        ++hostPoolRoutes();
    }

    void end_allocate_current_thread_to_pool(MempoolId_t pool) override {
        this->native().end_allocate_current_thread_to_pool(pool);
        --hostPoolRoutes();
    }
#endif

private:
    /// How many `HostMemPool`s this thread is inside.
    static int& hostPoolRoutes() noexcept {
        thread_local constinit int count = 0;
        return count;
    }
};

template <class Base> class EventHooks final : public Base {
#if MILA_COMPUTE_TORCH >= 216
    [[nodiscard]] bool backed_size_oblivious() const override { Base::noInterpreter(); }
#endif
};

} // namespace Mila::Python::ThisVersion
