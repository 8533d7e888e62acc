#pragma once

#include <Mila/Compute/Pool/Pool.hpp>
#include <Tool/RecordedTimeline.hpp>
#include <Tool/ReplayedRegions.hpp>

namespace Mila::Tool {

using namespace Dnn::Compute;

/// The device pool on addresses alone. Its streams' work ends at once, unless a trace's notes say otherwise.
class DryRun {
public:
    explicit DryRun(std::size_t streams);
    explicit DryRun(const Trace& trace) : DryRun(std::max(trace.timelines, trace.streams.size())) {}

    void* allocate(std::size_t bytes, std::size_t stream) { return allocateIn(pool_, bytes, *streams_[stream]); }
    void deallocate(void* pointer, std::size_t bytes, std::size_t stream) noexcept {
        deallocateIn(pool_, pointer, bytes, *streams_[stream]);
    }

    /// As `play`, for `count` of the trace's events from `first` on, with the notes before each.
    double play(const Trace& trace, std::size_t first, std::size_t count, std::span<void*> pointers);

    Pool& pool() noexcept { return pool_; }

    /// For `playWithNotes`.
    void* allocate(const Trace& trace, const Trace::Event& event);
    void deallocate(void* pointer, const Trace::Event& event, std::uint32_t region) noexcept;
    void follow(const Trace::Note& note, std::span<void*> pointers);
    void endPass();

private:
    struct Handle {
        [[nodiscard]] Pool& pool() const noexcept { return *held; }
        std::shared_ptr<Pool> held;
    };

    static void* allocateIn(Pool& pool, std::size_t bytes, Timeline& timeline) {
        void* pointer = pool.tryAllocate(bytes, 1, timeline);
        return pointer != nullptr ? pointer : pool.allocate(bytes, 1, timeline, timeline.isAllWork());
    }

    static void deallocateIn(Pool& pool, void* pointer, std::size_t bytes, Timeline& timeline) noexcept {
        if (!pool.tryDeallocate(pointer, bytes, timeline)) {
            pool.deallocate(pointer, bytes, timeline);
        }
    }

    Handle openRegion(const Trace::Region& region);

    std::shared_ptr<RecordedTimeline> allWork_ = std::make_shared<RecordedTimeline>(Trace::Note::Kind::allWork);
    std::vector<std::shared_ptr<RecordedTimeline>> streams_;
    Pool pool_;
    ReplayedRegions<Handle> regions_{{{std::shared_ptr<Pool>(), &pool_}},
                                     [this](const Trace::Region& region) { return openRegion(region); }};
};

} // namespace Mila::Tool
