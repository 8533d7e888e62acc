#pragma once

#include <Mila/Compute/Pool/Pool.hpp>
#include <Tool/RecordedTimeline.hpp>

namespace Mila::Tool {

using namespace Dnn::Compute;

/// The device pool on addresses alone. Its streams' work ends at once, unless a trace's notes say otherwise.
class DryRun {
public:
    explicit DryRun(std::size_t streams);

    void* allocate(std::size_t bytes, std::size_t stream) {
        Timeline& timeline = *streams_[stream];
        void* pointer = pool_.tryAllocate(bytes, 1, timeline);
        return pointer != nullptr ? pointer : pool_.allocate(bytes, 1, timeline, timeline.isAllWork());
    }

    void deallocate(void* pointer, std::size_t bytes, std::size_t stream) noexcept {
        if (!pool_.tryDeallocate(pointer, bytes, *streams_[stream])) {
            pool_.deallocate(pointer, bytes, *streams_[stream]);
        }
    }

    /// As `play`, for `count` of the trace's events from `first` on, with the notes before each.
    double play(const Trace& trace, std::size_t first, std::size_t count, std::span<void*> pointers);

    Pool& pool() noexcept { return pool_; }

private:
    void follow(const Trace::Note& note, std::span<void*> pointers);

    std::shared_ptr<RecordedTimeline> allWork_ = std::make_shared<RecordedTimeline>(Trace::Note::Kind::allWork);
    std::vector<std::shared_ptr<RecordedTimeline>> streams_;
    Pool pool_;
};

} // namespace Mila::Tool
