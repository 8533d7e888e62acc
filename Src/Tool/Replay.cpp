#include <Mila/Compute/Cuda/CudaDeviceProps.hpp>
#include <Mila/Compute/Pool/Rollback.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>
#include <Tool/Replay.hpp>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

namespace Mila::Tool {
namespace {

using Clock = std::chrono::steady_clock;

// So that the sums of a dry run without a limit stay in range.
constexpr std::size_t largestDryRun = std::size_t{1} << 50;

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
    Pool& pool() noexcept { return resource_.pool(); }

private:
    Resource resource_;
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
    std::vector<void*> pointers(trace.allocations());
    const Detail::Rollback atEnd([&, earlierLimit = pool.limit()] {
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
                nanoseconds += play(std::span(trace.events).subspan(at, std::min(eventsPerUpdate, count - at)),
                                    pointers, allocator);
                progress.show((pass + static_cast<double>(at) / static_cast<double>(count)) / options.passes);
            }
            result.passes.push_back(
                {nanoseconds / static_cast<double>(trace.allocations()), pool.statistics().driverCalls - calls});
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

DryRun::DryRun(std::size_t streams)
    : pool_(poolSettings<CudaDeviceMemoryResource>("device memory"), std::make_unique<DryRunSource>()) {
    std::generate_n(std::back_inserter(streams_), streams, [] { return std::make_shared<HostTimeline>(); });
    pool_.setLimit(largestDryRun);
}

ReplayResult replay(const Trace& trace, const ReplayOptions& options) {
    if (!options.dryRun) {
        [[maybe_unused]] const std::string& name =
            CudaDeviceProps::of(options.device).name; // Or it says why there is no GPU.
        if constexpr (MILA_COMPUTE_HAS_CUDA) {
            OnGpu<CudaDeviceMemoryResource> gpu(options.device, trace.streams.size());
            return replayOn(gpu, name, trace, options);
        }
    }
    DryRun dryRun(trace.streams.size());
    return replayOn(dryRun, "dry run", trace, options);
}

std::string bytesAsText(std::size_t bytes) {
    constexpr std::array units{"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    const auto unit = static_cast<std::size_t>(std::bit_width(bytes | 1U) - 1) / 10;
    return fmt::format("{:.{}f} {}", static_cast<double>(bytes) / static_cast<double>(std::size_t{1} << (10 * unit)),
                       unit == 0 ? 0 : 2, units[unit]);
}

std::string replayAsText(const Trace& trace, const ReplayResult& result) {
    const MemoryStatistics& figures = result.statistics;
    std::string text =
        fmt::format("{} allocations on {} stream{} ({})\n  peak live   {}\n  peak held   {}\n  waste       {:.2f}%\n",
                    trace.allocations(), trace.streams.size(), trace.streams.size() == 1 ? "" : "s", result.place,
                    bytesAsText(figures.peakLiveBytes), bytesAsText(figures.peakHeldBytes), figures.waste() * 100);
    for (std::size_t number = 0; const auto& pass : result.passes) {
        text += fmt::format("  pass {:<6} {:.1f} ns a pair, {} driver calls\n", ++number, pass.nanosecondsPerPair,
                            pass.driverCalls);
    }
    const auto note = [&text](std::size_t count, std::string_view what) {
        text += count != 0 ? fmt::format("{}: {}\n", what, count) : "";
    };
    note(trace.liveAtEnd, "Blocks still live at the end, and freed there");
    note(trace.unmatchedFrees, "Frees of blocks from before the recording, left out");
    note(trace.failedAllocations, "Failed allocations, left out");
    text += trace.cutShort ? "The file ends within an event, which was left out.\n" : "";
    if (!trace.otherMemories.empty()) {
        text += fmt::format("This is {:?}. --memory chooses from {}.\n", trace.memory, trace.otherMemories);
    }
    return text + (result.refusal ? fmt::format("It does not fit: {}\n", *result.refusal) : "It fits.\n");
}

std::string replayAsJson(const Trace& trace, const ReplayResult& result) {
    using Json = nlohmann::ordered_json;
    Json json{{"fits", !result.refusal},
              {"place", result.place},
              {"memory", trace.memory},
              {"other_memories", trace.otherMemories},
              {"allocations", trace.allocations()},
              {"streams", trace.streams.size()},
              {"live_at_end", trace.liveAtEnd},
              {"unmatched_frees", trace.unmatchedFrees},
              {"failed_allocations", trace.failedAllocations},
              {"cut_short", trace.cutShort},
              {"peak_live_bytes", result.statistics.peakLiveBytes},
              {"peak_reserved_bytes", result.statistics.peakHeldBytes},
              {"measured_reserved_bytes", result.measuredBytes ? Json(*result.measuredBytes) : Json()},
              {"waste", result.statistics.waste()},
              {"refusal", result.refusal ? Json(*result.refusal) : Json()},
              {"passes", Json::array()}};
    for (const auto& pass : result.passes) {
        json["passes"].push_back({{"ns_per_pair", pass.nanosecondsPerPair}, {"driver_calls", pass.driverCalls}});
    }
    return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

} // namespace Mila::Tool
