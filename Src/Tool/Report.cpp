#include <Tool/Report.hpp>
#include <Tool/Summary.hpp>

#include <fmt/format.h>

namespace Mila::Tool {
namespace {

constexpr std::size_t plotPoints = 900;
constexpr std::size_t rowsShown = 15;

struct Profile {
    struct Point {
        std::size_t lowestLive = std::numeric_limits<std::size_t>::max();
        std::size_t live = 0;
        std::size_t held = 0;
    };
    std::vector<Point> points;
    std::size_t eventsToPeak = 0;
    std::size_t peakLive = 0;
};

Profile profile(const Trace& trace, const ReplayOptions& options) {
    Profile result;
    DryRun run(trace);
    run.pool().setLimit(options.limit ? options.limit : run.pool().limit());
    std::vector<void*> pointers(trace.blocks());
    std::size_t live = 0;
    for (std::size_t done = 0; const Trace::Event& event : trace.events) {
        try {
            run.play(trace, done, 1, pointers);
        } catch (const OutOfMemory&) { // The plot ends where the program would.
            break;
        }
        live = event.frees ? live - event.bytes : live + event.bytes;
        result.points.resize(done * std::min(plotPoints, trace.events.size()) / trace.events.size() + 1);
        Profile::Point& point = result.points.back();
        point = {std::min(point.lowestLive, live), std::max(point.live, live),
                 std::max(point.held, run.pool().heldBytes())};
        if (++done; live > result.peakLive) {
            result.peakLive = live;
            result.eventsToPeak = done;
        }
    }
    return result;
}

std::string escaped(std::string_view text) {
    std::string safe;
    for (const char c : text) {
        safe += std::string_view("&<>\"'").find(c) != std::string_view::npos ? fmt::format("&#{};", int{c})
                                                                             : std::string(1, c);
    }
    return safe;
}

std::string plot(const Profile& profile, std::size_t events) {
    constexpr double left = 80;
    constexpr double bottom = 290;
    constexpr double height = 250;
    constexpr auto width = static_cast<double>(plotPoints);
    std::size_t highest = 1;
    for (const auto& point : profile.points) {
        highest = std::max(highest, point.held);
    }
    const std::size_t tick = std::max<std::size_t>(std::bit_ceil(highest / 7), 1);
    const std::size_t top = (highest + tick - 1) / tick * tick;
    const auto y = [top](std::size_t bytes) {
        return bottom - height * static_cast<double>(bytes) / static_cast<double>(top);
    };
    const auto x = [events](std::size_t index) {
        return left + width * static_cast<double>(index) / static_cast<double>(std::min(plotPoints, events));
    };
    const auto steps = [&](std::size_t Profile::Point::* value) {
        std::string path = fmt::format("M{} {}", left, bottom);
        for (std::size_t index = 0; const auto& point : profile.points) {
            path += fmt::format("V{:.1f}H{:.1f}", y(point.*value), x(++index));
        }
        return path;
    };
    std::string svg =
        R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1000 330" font-family="sans-serif" font-size="13" role="img" aria-label="Live and held memory over time"><rect width="1000" height="330" fill="#fff"/>)";
    for (std::size_t bytes = 0; bytes <= top; bytes += tick) {
        svg += fmt::format(
            R"(<path d="M{0} {1:.1f}h{2}" stroke="#ddd"/><text x="{0}" y="{1:.1f}" dx="-6" dy="4" text-anchor="end">{3}</text>)",
            left, y(bytes), width, bytesAsText(bytes));
    }
    svg += fmt::format(
        R"(<path d="{}V{}" fill="#9ec5e8"/><path d="{}V{}" fill="#3f83c0"/><path d="{}" fill="none" stroke="#d9480f" stroke-width="2"/>)",
        steps(&Profile::Point::live), bottom, steps(&Profile::Point::lowestLive), bottom, steps(&Profile::Point::held));
    return svg +
           fmt::format(
               R"svg(<text x="80" y="22" fill="#d9480f">━ held</text><text x="150" y="22" fill="#2b6aa3">■ live (light: its range within one point)</text>)svg"
               R"(<text x="80" y="312">0</text><text x="530" y="312" text-anchor="middle">allocations and frees</text><text x="980" y="312" text-anchor="end">{}</text></svg>)",
               events);
}

struct Row {
    std::string cells;
    std::size_t bytes = 0;
};

/// The largest rows, each with its share of the peak.
std::string table(std::string_view title, std::string_view heads, std::vector<Row> rows, std::size_t peak) {
    std::ranges::stable_sort(rows, std::greater(), &Row::bytes);
    std::string html = fmt::format("<h2>{}</h2><table><tr>{}<th>Size<th>Share of the peak", title, heads);
    std::size_t rest = peak;
    const auto add = [&](const Row& row) {
        const double share = static_cast<double>(row.bytes) / static_cast<double>(peak);
        html += fmt::format(R"(<tr>{}<td>{}<td><meter value="{:.4f}"></meter> {:.1f}%)", row.cells,
                            bytesAsText(row.bytes), share, share * 100);
        rest -= row.bytes;
    };
    for (const Row& row : std::span(rows).first(std::min(rows.size(), rowsShown))) {
        if (row.bytes != 0) {
            add(row);
        }
    }
    if (rest != 0) {
        add({fmt::format(R"(<td colspan="{}"><i>all others</i>)", std::ranges::count(heads, '<')), rest});
    }
    return html + "</table>\n";
}

std::string peakTables(const Trace& trace, const Profile& profile) {
    std::vector<const Trace::Event*> live(trace.blocks());
    for (const Trace::Event& event : std::span(trace.events).first(profile.eventsToPeak)) {
        live[event.block] = event.frees ? nullptr : &event;
    }
    std::erase(live, nullptr);
    const auto rowsFor = [](const std::vector<std::string>& names) {
        std::vector<Row> rows;
        std::ranges::transform(names, std::back_inserter(rows),
                               [](const std::string& name) { return Row{"<td>" + escaped(name)}; });
        return rows;
    };
    auto budgets = rowsFor(trace.budgets);
    std::vector<std::string> regionNames;
    std::ranges::transform(trace.regions, std::back_inserter(regionNames), &Trace::Region::name);
    auto regions = rowsFor(regionNames);
    auto streams = rowsFor(trace.streams);
    std::ranges::stable_sort(live, std::greater(), &Trace::Event::bytes);
    std::vector<Row> blocks;
    for (const Trace::Event* block : live) {
        Row& budget = budgets[trace.budgetOf[block->block]];
        budget.bytes += block->bytes;
        regions[trace.regionOf[block->block]].bytes += block->bytes;
        streams[block->stream].bytes += block->bytes;
        if (blocks.size() < rowsShown) {
            blocks.push_back(
                {fmt::format("<td>{}{}{}", block->block, budget.cells, streams[block->stream].cells), block->bytes});
        }
    }
    return (regions.size() > 1 ? table("Regions at the peak", "<th>Region", regions, profile.peakLive) : "") +
           table("Budgets at the peak", "<th>Budget", budgets, profile.peakLive) +
           table("Streams at the peak", "<th>Stream", streams, profile.peakLive) +
           table("The largest blocks at the peak", "<th>Block<th>Budget<th>Stream", blocks, profile.peakLive);
}

} // namespace

std::string reportPage(std::string_view title, const Trace& trace, const ReplayOptions& options,
                       const ReplayResult& result) {
    const Profile firstPass = profile(trace, options);
    return fmt::format(R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{0}</title>
<style>
body {{ font: 15px/1.4 sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }}
pre {{ white-space: pre-wrap }}
table {{ border-collapse: collapse }}
th, td {{ text-align: left; padding: 3px 24px 3px 0; border-bottom: 1px solid #ddd; min-width: 5em }}
td:nth-last-child(-n+2) {{ white-space: nowrap }}
</style>
<h1>{0}</h1>
<pre>{1}</pre>
<h2>Memory over the first pass</h2>
{2}
{3}</html>
)",
                       escaped(title), escaped(replayAsText(trace, result)), plot(firstPass, trace.events.size()),
                       peakTables(trace, firstPass));
}

} // namespace Mila::Tool
