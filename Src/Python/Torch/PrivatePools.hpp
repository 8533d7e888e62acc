#pragma once

#include "Ledger.hpp"

#include <Mila/Compute/Cuda/Graphs.hpp>

namespace Mila::Python {

/// One device's private pools, for graphs and `MemPool`s, and which allocations go to which. Thread-safe.
///
/// Each is a partition of the device's pool, with a lane for each stream, unless PyTorch's own allocator serves it.
class PrivatePools {
public:
    /// Where an allocation goes.
    using Place = Allocation::Extras;

    /// With `allNative`, PyTorch's own allocator serves them all.
    PrivatePools(Torch::CUDAAllocator& native, DeviceIndex device, bool allNative) noexcept
        : native_(&native), device_(device), allNative_(allNative) {}

    /// Makes the pool if there is none. It lives until each `hold` and `begin` has had its `release`.
    void hold(MempoolId_t id, std::shared_ptr<Torch::CUDAAllocator> segments = nullptr);
    void release(MempoolId_t id);

    /// Until `end`, allocations on the streams that `filter` accepts go to the pool. The newest such route wins.
    void begin(MempoolId_t id, std::function<bool(cudaStream_t)> filter);
    void end(MempoolId_t id);

    /// Has PyTorch's own allocator serve the pool from now on.
    void makeNative(MempoolId_t id);
    void setLending(MempoolId_t id, bool lends);

    [[nodiscard]] bool anyRoute() const noexcept { return anyRoute_.load(std::memory_order_relaxed); }

    /// Empty for the default pool.
    std::optional<Place> placeFor(const TorchStream& stream);

    /// The pools that may serve an allocation for which there is no room anywhere else.
    std::vector<Place> lenders(const TorchStream& stream);

    /// Forgets this thread's captures that have ended unannounced, as failed ones do. `valid` is known to exist.
    void dropFailed(const TorchStream& valid);

    /// These two throw if there is no such pool.
    [[nodiscard]] int uses(MempoolId_t id);
    [[nodiscard]] bool isNative(MempoolId_t id);

    /// Those that are ours, by the number of their partition.
    [[nodiscard]] std::map<std::uint64_t, MempoolId_t> partitions();

private:
    struct Private {
        int uses = 0;
        bool native = false;
        bool lends = false;
        std::shared_ptr<Detail::GraphMemory> memory = std::make_shared<Detail::GraphMemory>(true);
        std::map<cudaStream_t, std::shared_ptr<Timeline>> timelines;
    };

    struct Route {
        MempoolId_t pool;
        std::function<bool(cudaStream_t)> filter;
        TorchStream origin;
        std::thread::id thread = std::this_thread::get_id();
        std::optional<Detail::Graphs::Loan> capture; ///< So that what else the capture allocates shares the pool.
        std::vector<TorchStream> shown; ///< The streams that the library has seen in the capture.
    };

    Private& at(MempoolId_t id);
    Private& holdLocked(MempoolId_t id, std::shared_ptr<Torch::CUDAAllocator> segments);
    void releaseLocked(MempoolId_t id);
    void makeNativeLocked(MempoolId_t id, std::shared_ptr<Torch::CUDAAllocator> segments);
    void dropFailedLocked(const TorchStream& valid);
    Place placeIn(MempoolId_t id, const TorchStream& stream);

    Torch::CUDAAllocator* native_;
    DeviceIndex device_;
    bool allNative_;
    std::atomic<bool> anyRoute_{false};
    std::mutex mutex_; ///< Guards the rest.
    std::map<MempoolId_t, Private> pools_;
    std::list<Route> routes_; ///< Newest first.
    std::multiset<MempoolId_t> dropped_; ///< Routes that were taken for failed captures.
};

} // namespace Mila::Python
