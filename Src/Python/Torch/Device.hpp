#pragma once

#include "../NamedRegions.hpp"
#include "History.hpp"
#include "NativePools.hpp"
#include "PendingFrees.hpp"
#include "PrivatePools.hpp"

#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>

namespace Mila::Python {

/// What the devices of the allocator share.
struct Books {
    Torch::CUDAAllocator* native = nullptr; ///< PyTorch's own allocator.
    Ledger ledger;
    History history;
};

/// PyTorch's tensors on one GPU. Thread-safe, and never destroyed.
class Device {
public:
    using NativeAt = std::function<c10::DataPtr(Torch::CUDAAllocator&)>;

    /// What a private pool holds, and has held.
    struct PoolSize {
        c10::CachingAllocator::Stat held;
        std::uint64_t partition = 0; ///< Zero if PyTorch's own allocator serves it.
    };
    using PoolFigures = std::map<MempoolId_t, PoolSize>;

    /// A private pool's live blocks at one moment.
    struct Checkpoint : Torch::AllocatorState {
        MempoolId_t pool;
        std::map<void*, Allocation> live;
        std::shared_ptr<Torch::AllocatorState> native; ///< If PyTorch's own allocator serves the pool.
    };

    Device(DeviceIndex index, Books& books);

    // Device.cpp

    /// `region` may be null. Throws `OutOfMemory`, or what PyTorch's own allocator throws.
    void* allocate(std::size_t bytes, const TorchStream& stream, NamedRegions::Named* region);

    /// The block that was at that address before. Throws if that memory is not free for the stream. `nativeAt` does the
    /// same for memory of PyTorch's own allocator.
    void* allocateAt(void* pointer, std::size_t bytes, const TorchStream& stream, const NativeAt& nativeAt);

    /// For one that the ledger has closed, which leaves `allocatedBytes`.
    void free(void* pointer, Allocation allocation, std::size_t allocatedBytes);
    void recordUse(void* pointer, const TorchStream& user);

    /// Gives back what it can of a private pool that has been released, or of all such and the default pool.
    void emptyCache(MempoolId_t pool);

    [[nodiscard]] std::shared_ptr<Checkpoint> checkpoint(MempoolId_t pool);

    /// Frees all blocks of the pool, and allocates the checkpoint's. Returns those that it freed.
    std::vector<void*> restore(const Checkpoint& checkpoint);

    /// Ends the frees whose other streams have finished; with `wait`, all but those that a capture holds up.
    void collect(bool wait = false);

    /// For our pool and PyTorch's own together.
    void setFraction(double fraction);
    [[nodiscard]] double fraction() const noexcept { return fraction_; }

    /// PyTorch's own allocator has taken or returned a segment.
    void noteNativeSegment(const History::Entry& entry, bool taken);

    // DeviceReports.cpp

    [[nodiscard]] Torch::DeviceStats statistics();
    [[nodiscard]] PoolFigures poolFigures();
    void resetAccumulated();
    void resetPeaks();

    /// Those of one pool, or with the default one of all. `native` are those of PyTorch's own allocator.
    [[nodiscard]] std::vector<Torch::SegmentInfo> segments(MempoolId_t pool, std::vector<Torch::SegmentInfo> native);

    /// Counts and records the failure, and returns its message.
    std::string noteFailure(std::size_t bytes, const TorchStream& stream, const OutOfMemory& error);

    [[nodiscard]] DeviceIndex index() const noexcept { return index_; }
    [[nodiscard]] std::size_t totalBytes() const;
    [[nodiscard]] const CudaDeviceMemoryResource& resource() const noexcept { return resource_; }
    [[nodiscard]] PrivatePools& pools() noexcept { return pools_; }

private:
    using Place = PrivatePools::Place;

    /// A block that is asked for, and where it is to come from.
    struct Request {
        std::size_t bytes;
        const TorchStream& stream;
        const CudaResource& resource;
        std::optional<Place> place;
    };

    [[nodiscard]] const CudaResource& resourceOf(NamedRegions::Named* region) const {
        return region != nullptr ? region->on(index_) : resource_;
    }

    void* take(const Request& request);
    void* takeNative(std::size_t bytes, const TorchStream& stream, MempoolId_t pool);
    void* takeAtLimit(Request& request);
    static void* takeAt(void* pointer, const Request& request);
    void open(void* pointer, Request& request, const Stack& stack);
    void giveBack(void* pointer, const Allocation& allocation);
    [[nodiscard]] std::size_t allowedBytes() const;
    void applyLimit();

    void settleFigures();
    void notePages(Detail::Span pages, bool taken) noexcept;
    void noteStitch(void* pointer, const Allocation& allocation, bool made);
    void noteChange(void* pointer, const Allocation& allocation, bool made, std::size_t allocatedBytes);
    std::uint64_t partitionOf(MempoolId_t pool);
    void notePoolSize(MempoolId_t pool, std::uint64_t partition);

    DeviceIndex index_;
    Books* books_;
    CudaDeviceMemoryResource resource_;
    NativePools native_;
    PrivatePools pools_;
    PendingFrees pending_;
    PendingFrees stillActive_; ///< Ordinary ones, which the pool has back. They are here only for the figures.
    std::atomic<double> fraction_{1};
    std::atomic<std::size_t> nativeBytes_{0};
    std::atomic<std::uint64_t> timesAtLimitAtReset_{0};
    Detail::Mutex poolFiguresMutex_;
    PoolFigures poolFigures_;
};

} // namespace Mila::Python
