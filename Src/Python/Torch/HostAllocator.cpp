#include "HostAllocator.hpp"

#include "../PinnedBlocks.hpp"
#include "../Segments.hpp"
#include "Errors.hpp"
#include "History.hpp"
#include "TorchStream.hpp"
#include "Versions.hpp"

#include <Mila/Compute/Cuda/Driver.hpp>
#include <Mila/Compute/Platform/Once.hpp>

namespace Mila::Python {
namespace {

using c10::CachingAllocator::DurationStat;
using c10::CachingAllocator::Stat;

void merge(Stat& sum, const Stat& more) {
    sum = {sum.current + more.current, sum.peak + more.peak, sum.allocated + more.allocated, sum.freed + more.freed};
}

void merge(DurationStat& sum, const DurationStat& more) {
    if (more.count != 0) {
        sum.min = sum.count != 0 ? std::min(sum.min, more.min) : more.min;
        sum.max = std::max(sum.max, more.max);
        sum.total += more.total;
        sum.count += more.count;
    }
}

class PinnedAllocator : public at::HostAllocator {
public:
    struct Block {
        std::size_t bytes = 0;
        Stack stack;
    };

    static inline PinnedAllocator* instance = nullptr;

    c10::DataPtr allocate(std::size_t bytes) override {
        if (bytes == 0 || leavesToNative(bytes)) {
            return native_->allocate(bytes);
        }
        const History::Call call(history_, History::Level::STATE);
        void* pointer = take(bytes);
        c10::DataPtr owner{pointer, pointer, &release, c10::kCPU};
        history_.add(History::Entry::ALLOC, 0, {Detail::toAddress(pointer), bytes});
        const Detail::Mutex::Guard guard(mutex_);
        live_.emplace(Detail::toAddress(pointer), Block{bytes, call.stack()});
        stats_.active_requests.increase(1);
        stats_.active_bytes.increase(bytes);
        return owner;
    }

    /// `pointer` may lie anywhere in a block, and `context` may be that of a storage which only borrows it.
    bool record_event(void* pointer, void* context, c10::Stream stream) override {
        void* block = blockAround(pointer);
        block = block != nullptr ? block : blockAround(context);
        if (block == nullptr) {
            return native_->record_event(pointer, context, stream);
        }
        TorchStream(c10::cuda::CUDAStream(stream)).use([&](const StreamRef& user) {
            blocks().resource().delayFree(block, user);
        });
        return true;
    }

    void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }

    void empty_cache() override {
        const History::Call call(history_, History::Level::ALL);
        native_->empty_cache();
        if (const PinnedBlocks* started = blocks_) {
            timed(&at::HostStats::host_free_time, &Stat::freed, [&] { started->resource().trim(); });
        }
    }

    at::HostStats get_stats() override {
        at::HostStats sum = native_->get_stats();
        const Detail::Mutex::Guard guard(mutex_);
        for (const auto figure : counts) {
            merge(sum.*figure, stats_.*figure);
        }
        for (const auto figure : times) {
            merge(sum.*figure, stats_.*figure);
        }
        sum.num_host_alloc = sum.allocations.allocated;
        sum.num_host_free = sum.allocations.freed;
        return sum;
    }

    void reset_accumulated_stats() override {
        native_->reset_accumulated_stats();
        forEachFigure([](auto& figure) { figure.reset_accumulated(); });
    }

    void reset_peak_stats() override {
        native_->reset_peak_stats();
        forEachFigure([](auto& figure) { figure.reset_peak(); });
    }

    void begin_allocate_to_pool(MempoolId_t pool, std::function<bool(c10::Stream)> filter) override {
        const std::scoped_lock lock(capturesMutex_);
        if (captures_.erase({pool, std::this_thread::get_id()}) != 0) { // That capture has failed.
            native_->end_allocate_to_pool(pool);
            native_->release_pool(pool);
        }
        native_->begin_allocate_to_pool(pool, std::move(filter));
        captures_.emplace(pool, std::this_thread::get_id());
        anyCapture_ = true;
    }

    void end_allocate_to_pool(MempoolId_t pool) override {
        const std::scoped_lock lock(capturesMutex_);
        native_->end_allocate_to_pool(pool);
        std::erase_if(captures_, [&pool](const auto& capture) { return capture.first == pool; });
        anyCapture_ = !captures_.empty();
    }

    void release_pool(MempoolId_t pool) override { native_->release_pool(pool); }

protected:
    explicit PinnedAllocator(at::HostAllocator& native) noexcept : native_(&native) {}

    /// A graph may touch what was pinned during its capture at any launch, and PyTorch's own allocator keeps that
    /// apart.
    virtual bool leavesToNative(std::size_t /*bytes*/) {
        return anyCapture_ && TorchStream(c10::cuda::getCurrentCUDAStream().stream()).capturing();
    }

    at::HostAllocator& native() const noexcept { return *native_; }
    History& history() noexcept { return history_; }
    const History& history() const noexcept { return history_; }
    std::map<Address, Block> liveBlocks() { return Detail::Mutex::Guard(mutex_), std::map(live_); }

    /// All that the pool holds.
    std::vector<Segment> segments() {
        return blocks_ != nullptr ? segmentsOf(blocks().resource().pool()) : std::vector<Segment>();
    }

private:
    static constexpr std::array counts{&at::HostStats::active_requests, &at::HostStats::active_bytes,
                                       &at::HostStats::allocations, &at::HostStats::allocated_bytes};
    static constexpr std::array times{&at::HostStats::host_alloc_time, &at::HostStats::host_free_time};

    // As PyTorch does, it keeps to a device that has a context already.
    const PinnedBlocks& blocks() {
        started_.run([this] {
            auto made = std::make_unique<PinnedBlocks>(
                c10::cuda::getDeviceIndexWithPrimaryContext().value_or(c10::cuda::current_device()));
            made->resource().pool().watchPages(
                [this](Detail::Span segment, bool taken) { noteSegment(segment, taken); });
            if (const std::size_t reserved = Torch::CUDAAllocatorConfig::pinned_reserve_segment_size_mb()) {
                made->deallocate(made->allocate(reserved * Detail::mebibyte));
            }
            blocks_ = made.release();
        });
        return *blocks_;
    }

    void* take(std::size_t bytes) {
        try {
            void* pointer = blocks().tryAllocate(bytes);
            if (pointer == nullptr) {
                timed(&at::HostStats::host_alloc_time, &Stat::allocated, [&] { pointer = blocks().allocate(bytes); });
            }
            return pointer;
        } catch (const OutOfMemory& error) {
            C10_THROW_ERROR(OutOfMemoryError, c10::str("CUDA error: out of memory. MilaCompute is ", error.what()));
        } catch (const CudaError& error) {
            rethrowForTorch(error);
        }
    }

    static void release(void* pointer) {
        if (Detail::forked()) {
            return;
        }
        PinnedAllocator& self = *instance;
        const History::Call call(self.history_, History::Level::ALL);
        Detail::Span block{Detail::toAddress(pointer), 0};
        if (const Detail::Mutex::Guard guard(self.mutex_); const auto known = self.live_.extract(block.address)) {
            block.size = known.mapped().bytes;
            self.stats_.active_requests.decrease(1);
            self.stats_.active_bytes.decrease(block.size);
        }
        self.history_.add(History::Entry::FREE_REQUESTED, 0, block);
        self.history_.add(History::Entry::FREE_COMPLETED, 0, block);
        self.blocks().deallocate(pointer);
    }

    void* blockAround(const void* pointer) {
        const Detail::Mutex::Guard guard(mutex_);
        const auto above = live_.upper_bound(Detail::toAddress(pointer));
        if (above == live_.begin()) {
            return nullptr;
        }
        const auto& [start, block] = *std::prev(above);
        return Detail::toAddress(pointer) - start < block.bytes ? Detail::toPointer(start) : nullptr;
    }

    void noteSegment(Detail::Span segment, bool taken) noexcept {
        history_.add(taken ? History::Entry::SEGMENT_ALLOC : History::Entry::SEGMENT_FREE, 0, segment);
        const Detail::Mutex::Guard guard(mutex_);
        const auto change = taken ? &Stat::increase : &Stat::decrease;
        (stats_.allocations.*change)(1);
        (stats_.allocated_bytes.*change)(segment.size);
    }

    /// Counts the action's time if it has changed that count of segments.
    template <class Action>
    void timed(DurationStat at::HostStats::* time, std::int64_t Stat::* count, const Action& action) {
        using namespace std::chrono;
        const std::int64_t before = (Detail::Mutex::Guard(mutex_), std::int64_t{stats_.allocations.*count});
        const auto start = steady_clock::now();
        action();
        if (const Detail::Mutex::Guard guard(mutex_); stats_.allocations.*count != before) {
            (stats_.*time).increase(duration_cast<microseconds>(steady_clock::now() - start).count());
        }
    }

    template <class Action> void forEachFigure(const Action& action) {
        const Detail::Mutex::Guard guard(mutex_);
        std::ranges::for_each(counts, [&](auto figure) { action(stats_.*figure); });
        std::ranges::for_each(times, [&](auto figure) { action(stats_.*figure); });
    }

    at::HostAllocator* native_;
    Detail::Once started_;
    std::atomic<const PinnedBlocks*> blocks_{nullptr};
    std::atomic<bool> anyCapture_{false};
    std::mutex capturesMutex_;
    std::set<std::pair<MempoolId_t, std::thread::id>> captures_;
    History history_;
    Detail::Mutex mutex_; ///< Guards the rest.
    std::map<Address, Block> live_;
    at::HostStats stats_;
};

} // namespace

at::HostAllocator& hostAllocator(at::HostAllocator& native) {
    static auto* const one = PinnedAllocator::instance = new ThisVersion::HostAllocator<PinnedAllocator>(native);
    return *one;
}

} // namespace Mila::Python
