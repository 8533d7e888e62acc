// The library's own traces. Docs/Traces.md gives the format.
#include <Tool/TraceBuilder.hpp>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace Mila::Tool {
namespace {

constexpr std::string_view separators = " \t,;";
constexpr std::uint64_t newestVersion = 3;
constexpr std::uint64_t anyNumber = std::numeric_limits<std::uint32_t>::max();

/// The name at the end of a line, which must have the number `next`.
std::string readName(Lines& lines, std::string_view number, std::size_t next, std::uint64_t most = Trace::mostNames) {
    if (lines.number(number, "a name's number", most) != next) {
        lines.fail(fmt::format("names are numbered in order, so this must be number {}", next));
    }
    const std::string_view line = lines.text();
    const auto name = nlohmann::json::parse(line.substr(std::min(line.find('"'), line.size())), nullptr, false);
    if (!name.is_string()) {
        lines.fail("a name must be a JSON string, as it was recorded");
    }
    return name.get<std::string>();
}

/// The lines that version 3 has added, and a trim. False for any other.
bool readPoolLine(Lines& lines, std::span<const std::string_view> fields, std::uint64_t version,
                  TraceBuilder& builder) {
    using Kind = Trace::Note::Kind;
    constexpr std::array kinds{std::pair{"t", Kind::trim}, std::pair{"z", Kind::sleep}, std::pair{"k", Kind::wake},
                               std::pair{"d", Kind::regionClosed}};
    const auto memory = [&](std::size_t field) {
        return lines.number(fields[field], "a memory", builder.memories.size() - 1);
    };
    if (version > 2 && fields.size() > 4 && sameWord(fields[0], "r")) {
        const auto& backings = Dnn::Compute::Detail::backingNames;
        const auto* const backing =
            std::ranges::find_if(backings, [&](const char* word) { return sameWord(fields[3], word); });
        if (backing == backings.end()) {
            lines.fail("a region's kind must be `pages`, `large-pages` or `segments`");
        }
        Trace::Region region{readName(lines, fields[1], builder.trace.regions.size(), anyNumber),
                             static_cast<Dnn::Compute::Backing>(backing - backings.begin())};
        if (region.name.empty()) {
            lines.fail("a region's name must not be empty");
        }
        builder.openRegion(std::move(region), memory(2));
        return true;
    }
    const auto kind = std::ranges::find_if(kinds, [&](const auto& known) { return sameWord(fields[0], known.first); });
    if (kind == kinds.end() || fields.size() < 2 ||
        (version > 2 ? fields.size() > 3 : fields.size() > 2 || kind != kinds.begin())) {
        return false;
    }
    builder.note({.kind = kind->second,
                  .value = memory(1),
                  .other = fields.size() > 2 ? lines.number(fields[2], "a region", anyNumber) : 0},
                 {});
    return true;
}

/// The lines on streams that version 2 has added. False for any other.
bool readNote(Lines& lines, std::span<const std::string_view> fields, TraceBuilder& builder) {
    using Kind = Trace::Note::Kind;
    constexpr std::array kinds{std::pair{"host", Kind::hostStream}, std::pair{"queue", Kind::queue},
                               std::pair{"all", Kind::allWork}, std::pair{"graph", Kind::graph}};
    const auto is = [&](std::string_view letter, std::size_t count) {
        return sameWord(fields[0], letter) && fields.size() == count;
    };
    const auto stream = [&](std::size_t field) {
        return std::to_string(lines.number(fields[field], "a stream", anyNumber));
    };
    const auto ticket = [&](std::size_t field) {
        return lines.number(fields[field], "a ticket", std::numeric_limits<std::uint64_t>::max());
    };
    if (is("n", 5)) {
        const auto kind =
            std::ranges::find_if(kinds, [&](const auto& known) { return sameWord(fields[2], known.first); });
        if (kind == kinds.end()) {
            lines.fail("a stream's kind must be `host`, `queue`, `all` or `graph`");
        }
        builder.note({.kind = kind->second,
                      .value = ticket(3),
                      .other = lines.number(fields[4], "a graph", std::numeric_limits<std::uint64_t>::max())},
                     stream(1));
    } else if (is("c", 3) || is("e", 3) || is("y", 3)) {
        builder.note({.kind = is("c", 3)   ? Kind::cut
                              : is("e", 3) ? Kind::foundEnded
                                           : Kind::awaited,
                      .value = ticket(2)},
                     stream(1));
    } else if (is("w", 4)) {
        builder.note({.kind = Kind::wait, .value = ticket(3)}, stream(1), stream(2));
    } else if (is("x", 2)) {
        builder.note({.kind = Kind::closed}, stream(1));
    } else if (is("u", 3)) {
        builder.note({.kind = Kind::use, .value = lines.number(fields[1], "a block", anyNumber)}, stream(2));
    } else {
        return false;
    }
    return true;
}

/// The plain form counts as version 0.
void readEvent(Lines& lines, std::uint64_t version, TraceBuilder& builder) {
    const bool recorded = version != 0;
    const auto& fields = lines.split(separators);
    if (version > 1 && (readNote(lines, fields, builder) || readPoolLine(lines, fields, version, builder))) {
        return;
    }
    const auto is = [&](std::string_view letter, std::size_t plain, std::size_t full) {
        return sameWord(fields[0], letter) && fields.size() == (recorded ? full : plain);
    };
    const auto stream = [&] { return std::to_string(recorded ? lines.number(fields[2], "a stream", anyNumber) : 0); };
    if (const bool inRegion = version > 2 && is("a", 0, 6); inRegion || is("a", 2, 5)) {
        const std::uint64_t bytes = lines.number(fields[1], "a size", Trace::largestBlock);
        const std::size_t memory = recorded ? lines.number(fields[3], "a memory", builder.memories.size() - 1) : 0;
        const std::size_t budget = recorded ? lines.number(fields[4], "a budget", builder.trace.budgets.size() - 1) : 0;
        builder.allocate(bytes, stream(), memory, budget,
                         inRegion ? lines.number(fields[5], "a region", anyNumber) : 0);
    } else if (const bool alone = version > 1 && is("o", 0, 3); alone || is("f", 2, 3)) {
        if (recorded && lines.unterminated() && !builder.hasStream(stream())) {
            lines.fail("its stream may be cut");
        }
        builder.free(lines.number(fields[1], "a block", anyNumber), stream(), alone);
    } else if (recorded && fields.size() > 1 && (sameWord(fields[0], "m") || sameWord(fields[0], "b"))) {
        auto& names = sameWord(fields[0], "m") ? builder.memories : builder.trace.budgets;
        names.push_back(readName(lines, fields[1], names.size()));
    } else if (!is("s", 1, 1)) {
        lines.fail(version > 1
                       ? "expected `a BYTES STREAM MEMORY BUDGET`, `f BLOCK STREAM`, or another line of its version"
                   : recorded ? "expected `a BYTES STREAM MEMORY BUDGET`, `f BLOCK STREAM`, `s`, or a name"
                              : "expected `a BYTES`, `f BLOCK` or `s`");
    }
}

} // namespace

bool readRecordedTrace(Lines& lines, TraceBuilder& builder) {
    if (!lines.next()) {
        return false;
    }
    const auto& header = lines.split(separators);
    if (header.size() != 2 || !sameWord(header[0], "mila-trace")) {
        return false;
    }
    const auto version = lines.number(header[1], "the version", anyNumber);
    if (version == 0 || version > newestVersion) {
        lines.fail(
            fmt::format("this MilaCompute reads up to version {} of the format, and a later one needs a newer release",
                        newestVersion));
    }
    while (lines.next()) {
        try {
            readEvent(lines, version, builder);
        } catch (const std::invalid_argument&) {
            if (!lines.unterminated()) {
                throw;
            }
            builder.trace.cutShort = true;
        }
    }
    return true;
}

bool readPlainTrace(Lines& lines, TraceBuilder& builder) {
    while (lines.next()) {
        readEvent(lines, 0, builder);
    }
    return true;
}

} // namespace Mila::Tool
