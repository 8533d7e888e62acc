#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>
#include <Mila/Compute/Resources/Region.hpp>
#include <Tool/Replay.hpp>

#include <fmt/format.h>

namespace Mila::Tool {
namespace {

using Clock = std::chrono::steady_clock;

/// A template, so that a build without CUDA never instantiates it.
template <class Resource> class OnGpu {
public:
    OnGpu(int device, std::size_t streams) : resource_(device) {
        while (streams_.size() < streams) {
            streams_.emplace_back(device);
        }
        resource_.deallocate(resource_.allocate(1), 1); // The pool can then see the device's free memory.
        resource_.trim();
        resource_.resetPeaks();
    }

    void* allocate(std::size_t bytes, std::size_t stream) { return resource_.allocateAsync(bytes, streams_[stream]); }
    void deallocate(void* pointer, std::size_t bytes, std::size_t stream) noexcept {
        resource_.deallocateAsync(pointer, bytes, streams_[stream]);
    }
    double play(const Trace& trace, std::size_t first, std::size_t count, std::span<void*> pointers) {
        const auto sleeps = [](const Trace::Note& note) { return note.kind == Trace::Note::Kind::sleep; };
        followsNotes_ =
            first != 0 ? followsNotes_ : trace.regions.size() > 1 || std::ranges::any_of(trace.notes, sleeps);
        return followsNotes_ ? playWithNotes(trace, first, count, pointers, *this)
                             : Tool::play(std::span(trace.events).subspan(first, count), pointers, *this);
    }
    Pool& pool() noexcept { return resource_.pool(); }

    void* allocate(const Trace& trace, const Trace::Event& event) {
        return regions_.forAllocation(trace, event.block).held->allocateAsync(event.bytes, streams_[event.stream]);
    }
    void deallocate(void* pointer, const Trace::Event& event, std::uint32_t region) noexcept {
        regions_.forFree(region).held->deallocateAsync(pointer, event.bytes, streams_[event.stream]);
    }
    void follow(const Trace::Note& note, std::span<void*> /*pointers*/) {
        note.concernsPool() ? regions_.follow(note) : void();
    }
    void endPass() { regions_.endPass(); }

private:
    struct Handle {
        [[nodiscard]] Pool& pool() const noexcept { return held->pool(); }
        std::shared_ptr<const CudaResource> held;
    };

    [[nodiscard]] Handle openRegion(const Trace::Region& region) const {
        return {std::make_shared<Region<Resource>>(region.name, resource_, region.backing)};
    }

    Resource resource_;
    bool followsNotes_ = false;
    ReplayedRegions<Handle> regions_{{std::make_shared<Resource>(resource_)},
                                     [this](const Trace::Region& region) { return openRegion(region); }};
    std::vector<Stream> streams_;
};

/// A line on the terminal, once a replay has taken a while.
class ProgressLine {
public:
    ProgressLine() = default;
    ProgressLine(const ProgressLine&) = delete;
    ProgressLine& operator=(const ProgressLine&) = delete;
    ~ProgressLine() { std::fputs(shown_ ? "\r\033[K" : "", stderr); }

    void show(double share) {
        if (Clock::now() > due_ && Detail::System::errorsGoToTerminal()) {
            fmt::print(stderr, "\rreplaying: {:.0f}%", share * 100);
            shown_ = true;
            due_ = Clock::now() + interval;
        }
    }

private:
    static constexpr std::chrono::milliseconds interval{250};
    Clock::time_point due_ = Clock::now() + interval;
    bool shown_ = false;
};

template <class Allocator>
ReplayResult replayOn(Allocator& allocator, std::string place, const Trace& trace, const ReplayOptions& options) {
    constexpr std::size_t eventsPerUpdate = 8192;
    Pool& pool = allocator.pool();
    std::vector<void*> pointers(trace.blocks());
    const Detail::ScopeExit atEnd([&, earlierLimit = pool.limit()] {
        std::ranges::for_each(pointers, [&](void* pointer) { allocator.deallocate(pointer, unknownSize, 0); });
        pool.setLimit(earlierLimit);
    });
    pool.setLimit(options.limit ? options.limit : pool.limit());
    ReplayResult result;
    result.place = std::move(place);
    const auto freeBefore = pool.source().freeBytes();
    ProgressLine progress;
    try {
        for (unsigned pass = 0; pass < options.passes; ++pass) {
            const std::uint64_t calls = pool.statistics().driverCalls;
            double nanoseconds = 0;
            for (std::size_t at = 0, count = trace.events.size(); at < count; at += eventsPerUpdate) {
                nanoseconds += allocator.play(trace, at, std::min(eventsPerUpdate, count - at), pointers);
                progress.show((pass + static_cast<double>(at) / static_cast<double>(count)) / options.passes);
            }
            result.passes.push_back(
                {nanoseconds / static_cast<double>(trace.blocks()), pool.statistics().driverCalls - calls});
        }
    } catch (const OutOfMemory& error) {
        result.refusal = error.what();
    }
    result.statistics = pool.statistics();
    if (const auto freeAfter = pool.source().freeBytes(); freeBefore && freeAfter && freeAfter <= freeBefore) {
        result.measuredBytes = *freeBefore - *freeAfter;
    }
    return result;
}

} // namespace

ReplayResult replay(const Trace& trace, const ReplayOptions& options) {
    if (!options.dryRun) {
        [[maybe_unused]] const std::string& name =
            CudaDeviceProps::of(options.device).name; // Or it says why there is no GPU.
        if constexpr (MILA_COMPUTE_HAS_CUDA) {
            OnGpu<CudaDeviceMemoryResource> gpu(options.device, trace.streams.size());
            return replayOn(gpu, name, trace, options);
        }
    }
    DryRun dryRun(trace);
    return replayOn(dryRun, "dry run", trace, options);
}

} // namespace Mila::Tool
