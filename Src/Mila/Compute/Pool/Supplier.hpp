#pragma once

#include <Mila/Compute/Pool/Reclaimer.hpp>

namespace Mila::Dnn::Compute::Detail {

/// Finds room for a request that has left the fast path. It tries, in this order: memory that the lane may use at once,
/// growth, and only at the limit, waiting.
class Supplier {
public:
    struct Call {
        Lane& lane; ///< It has been entered.
        Timeline& timeline;
        Lane::Request request;
        bool mayWait = false; ///< For all work, while there is room.
    };

    Supplier(LaneContext& context, Partitions& partitions, Growth& growth, Reclaimer& reclaimer,
             std::size_t granularity) noexcept
        : context_(&context), partitions_(&partitions), growth_(&growth), reclaimer_(&reclaimer),
          granularity_(granularity) {}

    /// These return null or false if there is no room, however long they wait.
    void* allocate(const Call& call);
    void* allocateExtensible(const Call& call, std::size_t capacity);
    bool extend(Lane& lane, Extensible& block, std::size_t bytes);
    void shrink(Lane& lane, Extensible& block, std::size_t bytes);

    [[nodiscard]] std::uint64_t timesAtLimit() const noexcept { return timesAtLimit_; }

private:
    /// Whether the lane takes more of the free memory, before it asks whether its own frees have ended.
    [[nodiscard]] bool widensFirst(const Call& call) const noexcept;
    void* reuse(const Call& call);
    bool bringPages(const Call& call);
    void* grow(const Call& call, Arena::Effort effort);
    void* atLimit(const Call& call);
    void* findOrGrow(const Call& call, Arena::Effort effort);
    static Block* takeBusyHole(const Call& call);
    Block* stitchBusyHoles(const Call& call);
    static void* waitOnDevice(const Call& call, Block* block);
    void* waitForDeferred(const Call& call);
    [[nodiscard]] std::optional<std::size_t> goalBefore(std::size_t more);
    [[nodiscard]] bool cannotFit(std::size_t bytes);
    [[nodiscard]] bool bloated(const Lane& asker, std::size_t size);

    LaneContext* context_;
    Partitions* partitions_;
    Growth* growth_;
    Reclaimer* reclaimer_;
    std::size_t granularity_;
    std::atomic<std::uint64_t> timesAtLimit_{0};
};

} // namespace Mila::Dnn::Compute::Detail
