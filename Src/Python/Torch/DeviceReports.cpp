// What a device tells PyTorch: statistics, history, the profiler, snapshots and failures.
#include "../Segments.hpp"
#include "Device.hpp"

#include <c10/core/impl/GPUTrace.h>

namespace Mila::Python {
namespace {

using c10::CachingAllocator::Stat;

template <class Action> void forEachStat(Torch::DeviceStats& stats, Device::PoolFigures& pools, const Action& action) {
    for (auto* each : {&stats.allocation, &stats.active, &stats.allocated_bytes, &stats.active_bytes,
                       &stats.requested_bytes, &stats.reserved_bytes}) {
        std::ranges::for_each(*each, action);
    }
    for (auto& [id, size] : pools) {
        std::invoke(action, size.held);
    }
}

/// Adds what others have live in the pool, as CuPy may.
void addOthers(Stat& stat, std::size_t ours, std::size_t all, std::size_t peak) {
    stat.increase(Detail::beyond(all, ours));
    stat.peak = std::max(stat.peak, static_cast<std::int64_t>(peak));
}

Torch::SegmentInfo describe(const Segment& segment, DeviceIndex device, MempoolId_t pool) {
    Torch::SegmentInfo info;
    info.device = device;
    info.address = segment.address;
    info.total_size = segment.size;
    info.is_large = info.is_expandable = true;
    info.owner_private_pool_id = std::move(pool);
    for (const Segment::Block& block : segment.blocks) {
        const bool used = block.requested.has_value();
        info.blocks.push_back({block.size, block.requested.value_or(0), 0, used, used, nullptr});
    }
    return info;
}

/// Adds what only the plug-in knows of the blocks, and sums them up.
void complete(Torch::SegmentInfo& segment, const std::map<void*, Allocation>& live,
              const std::map<void*, Allocation>& pending) {
    segment.requested_size = segment.allocated_size = segment.active_size = 0;
    Address at = segment.address;
    for (Torch::BlockInfo& block : segment.blocks) {
        void* const pointer = Detail::toPointer(std::exchange(at, at + block.size));
        for (const auto* known : {&live, &pending}) {
            if (const auto found = known->find(pointer); found != known->end() && found->second.extras) {
                block.context_when_allocated = found->second.extras->stack;
            }
        }
        block.allocated = block.allocated && !pending.contains(pointer);
        segment.allocated_size += block.allocated ? block.size : 0;
        segment.active_size += block.active ? block.size : 0;
        segment.requested_size += block.active ? block.requested_size : 0;
    }
}

} // namespace

void Device::settleFigures() {
    if (stillActive_.any() && !Detail::forked()) {
        for (const auto& ended : stillActive_.collect()) {
            books_->ledger.settle(ended.allocation);
        }
    }
}

void Device::notePages(Detail::Span pages, bool taken) noexcept {
    books_->ledger.withFigures(index_, [&](Ledger::Figures& figures) {
        Stat& reserved = figures.torch.reserved_bytes.front();
        taken ? reserved.increase(pages.size) : reserved.decrease(pages.size);
        ++(taken ? figures.torch.num_device_alloc : figures.torch.num_device_free);
    });
}

// In PyTorch's terms, the memory of a stitched block is mapped at the block's address while that lives, and not at its
// pieces'. Every block then lies in a segment, and the segments add up to what is held.
void Device::noteStitch(void* pointer, const Allocation& allocation, bool made) {
    const Detail::Span view{Detail::toAddress(pointer), allocation.size()};
    const auto pieces = allocation.native() ? std::vector<Detail::Span>() : resource_.pool().piecesOf(pointer);
    if (pieces.empty() || pieces.front().address == view.address) {
        return;
    }
    for (const Detail::Span gone : made ? pieces : std::vector{view}) {
        books_->history.add(History::Entry::SEGMENT_UNMAP, index_, gone, nullptr, allocation.pool());
    }
    for (const Detail::Span come : made ? std::vector{view} : pieces) {
        books_->history.add(History::Entry::SEGMENT_MAP, index_, come, nullptr, allocation.pool());
    }
}

void Device::noteChange(void* pointer, const Allocation& allocation, bool made, std::size_t allocatedBytes) {
    const Address address = Detail::toAddress(pointer);
    if (books_->history.watched()) [[unlikely]] {
        if (made) {
            noteStitch(pointer, allocation, true);
        }
        books_->history.add(made ? History::Entry::ALLOC : History::Entry::FREE_REQUESTED, index_,
                            {address, allocation.bytes}, allocation.stream.handle(), allocation.pool());
    }
    if (allocation.native()) { // Its allocator tells the rest.
        return;
    }
    const auto size = static_cast<std::int64_t>(allocation.size());
    c10::reportMemoryUsageToProfiler(pointer, made ? size : -size, allocatedBytes,
                                     resource_.pool().heldBytes() + nativeBytes_, {c10::kCUDA, index_});
    if (c10::impl::GPUTrace::haveState) {
        const auto& tracer = *c10::impl::GPUTrace::get_trace();
        made ? tracer->trace_gpu_memory_allocation(c10::kCUDA, address)
             : tracer->trace_gpu_memory_deallocation(c10::kCUDA, address);
    }
}

/// Zero for a pool that holds nothing of ours.
std::uint64_t Device::partitionOf(MempoolId_t pool) {
    const Detail::Mutex::Guard guard(poolFiguresMutex_);
    const auto known = poolFigures_.find(pool);
    return known != poolFigures_.end() ? known->second.partition : 0;
}

void Device::notePoolSize(MempoolId_t pool, std::uint64_t partition) {
    const std::size_t bytes = resource_.pool().heldBytes(partition);
    const Detail::Mutex::Guard guard(poolFiguresMutex_);
    PoolSize& size = poolFigures_[pool];
    const auto before = static_cast<std::size_t>(size.held.current);
    bytes >= before ? size.held.increase(bytes - before) : size.held.decrease(before - bytes);
    size.partition = bytes != 0 ? partition : 0;
}

Device::PoolFigures Device::poolFigures() {
    const auto copy = [this] { return Detail::Mutex::Guard(poolFiguresMutex_), PoolFigures(poolFigures_); };
    for (const auto& [id, size] : copy()) {
        if (size.partition != 0) {
            notePoolSize(id, size.partition);
        }
    }
    return copy();
}

Torch::DeviceStats Device::statistics() {
    settleFigures();
    auto [stats, pooledBytes, pooledBlocks, pooledEver] = books_->ledger.withFigures(index_, std::identity());
    const MemoryStatistics pool = resource_.statistics();
    if (pool.allocations > pooledEver) {
        for (auto* bytes : {&stats.allocated_bytes, &stats.active_bytes, &stats.requested_bytes}) {
            addOthers(bytes->front(), pooledBytes, pool.liveBytes, pool.peakLiveBytes);
        }
        for (auto* blocks : {&stats.allocation, &stats.active}) {
            addOthers(blocks->front(), pooledBlocks, pool.liveBlocks, 0);
        }
    }
    stats.num_alloc_retries = static_cast<std::int64_t>(pool.timesAtLimit - timesAtLimitAtReset_);
    stats.max_split_size = -1;
    return stats;
}

void Device::resetAccumulated() {
    timesAtLimitAtReset_ = resource_.statistics().timesAtLimit;
    const Detail::Mutex::Guard guard(poolFiguresMutex_);
    books_->ledger.withFigures(index_, [this](Ledger::Figures& figures) {
        forEachStat(figures.torch, poolFigures_, &Stat::reset_accumulated);
        figures.torch.num_ooms = figures.torch.num_device_alloc = figures.torch.num_device_free = 0;
    });
}

void Device::resetPeaks() {
    settleFigures();
    resource_.resetPeaks();
    const Detail::Mutex::Guard guard(poolFiguresMutex_);
    books_->ledger.withFigures(
        index_, [this](Ledger::Figures& figures) { forEachStat(figures.torch, poolFigures_, &Stat::reset_peak); });
}

std::vector<Torch::SegmentInfo> Device::segments(MempoolId_t pool, std::vector<Torch::SegmentInfo> native) {
    auto found = std::move(native);
    auto owners = pools_.partitions();
    for (const Segment& segment : segmentsOf(resource_.pool())) {
        found.push_back(describe(segment, index_, owners[segment.partition]));
    }
    std::erase_if(found, [&](const Torch::SegmentInfo& segment) {
        return segment.device != index_ || (pool != defaultPool && segment.owner_private_pool_id != pool);
    });
    const auto live = books_->ledger.all(index_);
    const auto pending = pending_.all();
    for (Torch::SegmentInfo& segment : found) {
        complete(segment, live, pending);
    }
    std::ranges::sort(found, {}, &Torch::SegmentInfo::address);
    return found;
}

// Libraries that retry with a smaller batch look for PyTorch's words.
std::string Device::noteFailure(std::size_t bytes, const TorchStream& stream, const OutOfMemory& error) {
    using c10::CachingAllocator::format_size;
    const History::Call call(books_->history, History::Level::STATE);
    books_->ledger.withFigures(index_, [](Ledger::Figures& figures) { ++figures.torch.num_ooms; });
    const Torch::DeviceStats stats = statistics();
    const auto allocated = static_cast<std::size_t>(stats.allocated_bytes.front().current);
    const auto reserved = static_cast<std::size_t>(stats.reserved_bytes.front().current);
    const std::size_t free = error.figures().freeBytes.value_or(0);
    books_->history.add(History::Entry::OOM, index_, {free, bytes}, stream.handle());
    c10::reportOutOfMemoryToProfiler(static_cast<std::int64_t>(bytes), allocated, reserved, {c10::kCUDA, index_});
    return c10::str("CUDA out of memory. Tried to allocate ", format_size(bytes), ". GPU ", int{index_},
                    " has a total capacity of ", format_size(totalBytes()), " of which ", format_size(free),
                    " is free. ", fraction_ < 1 ? format_size(allowedBytes()) + " allowed; " : "",
                    "Of the allocated memory ", format_size(allocated), " is allocated by PyTorch, and ",
                    format_size(Detail::beyond(reserved, allocated)),
                    " is reserved by PyTorch but unallocated. MilaCompute is ", error.what());
}

} // namespace Mila::Python
