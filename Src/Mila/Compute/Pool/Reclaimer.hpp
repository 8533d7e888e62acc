#pragma once

#include <Mila/Compute/Pool/Lanes/Partitions.hpp>
#include <Mila/Compute/Pool/Pages/Growth.hpp>

namespace Mila::Dnn::Compute::Detail {

/// Owns every wait of the host for freed blocks, and gives memory back to the source.
class Reclaimer {
public:
    Reclaimer(LaneContext& context, Partitions& partitions, Growth& growth, PageSource& source) noexcept
        : context_(&context), partitions_(&partitions), growth_(&growth), source_(&source) {}

    /// For an allocation that has left the fast path. One that `mayWait` also clears a backlog that has piled up.
    void collect(Lane& lane, bool mayWait);

    /// Waits for all work, if a backlog has made calls that may not wait grow the pool.
    void clearBacklog();

    /// Waits, for a bounded time, until `attempt` succeeds or the lane's deferred frees are in proportion.
    bool awaitOwnFrees(Lane& lane, std::size_t size, const std::function<bool()>& attempt);

    /// Returns unused pages whose work has ended, until the pool holds no more than `goal`.
    void releaseIdle(std::size_t goal = 0);

    /// The same for the spare pages of extensible blocks alone.
    void releaseSpare(std::size_t goal);

    /// Lets `releaseIdle` tell, later, that a deferred block's own stream has finished with it, however busy that is
    /// then.
    void fenceDeferredFrees();

    /// Takes back all that lanes keep, and returns it as its work ends, until `enough()`. False if that never holds.
    bool releaseUntil(const std::function<bool()>& enough);

    /// Waits for the work on freed blocks, and returns every unused page and record.
    void trim();
    void trim(std::uint64_t partition);

    /// Returns all memory, live or not. With `remember`, later frees of the live blocks are no mistake.
    void releaseAll(bool remember);

private:
    [[nodiscard]] std::size_t backlogLimit(std::size_t share, std::size_t least) const noexcept;
    void settleBacklog();
    bool pollFindsAGraphInTheWay();
    bool reclaim(std::size_t leastHole, const std::function<bool()>& enough);
    std::vector<Fence> recallAll(std::size_t leastHole, bool onlyReady);
    void releaseUnused(bool discard, std::size_t goal = 0);

    LaneContext* context_;
    Partitions* partitions_;
    Growth* growth_;
    PageSource* source_;
    std::atomic<bool> backlogHurts_{false}; ///< Since the last trim, the pool has grown past a backlog.
};

} // namespace Mila::Dnn::Compute::Detail
