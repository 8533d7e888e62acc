// What a replay prints.
#include <Tool/Summary.hpp>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

namespace Mila::Tool {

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
    note(trace.unmatchedFrees, "Blocks from before the recording, live until their frees");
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
