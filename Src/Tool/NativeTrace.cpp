// The library's own traces. Docs/Traces.md gives the format.
#include <Tool/TraceBuilder.hpp>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace Mila::Tool {
namespace {

constexpr std::string_view separators = " \t,;";
constexpr std::uint64_t newestVersion = 1;
constexpr std::uint64_t anyNumber = std::numeric_limits<std::uint32_t>::max();

void readName(Lines& lines, std::string_view number, std::vector<std::string>& names) {
    if (lines.number(number, "a name's number", Trace::mostNames) != names.size()) {
        lines.fail(fmt::format("names are numbered in order, so this must be number {}", names.size()));
    }
    const std::string_view line = lines.text();
    const auto name = nlohmann::json::parse(line.substr(std::min(line.find('"'), line.size())), nullptr, false);
    if (!name.is_string()) {
        lines.fail("a name must be a JSON string, as it was recorded");
    }
    names.push_back(name.get<std::string>());
}

void readEvent(Lines& lines, bool recorded, TraceBuilder& builder) {
    const auto& fields = lines.split(separators);
    const auto is = [&](std::string_view letter, std::size_t plain, std::size_t full) {
        return sameWord(fields[0], letter) && fields.size() == (recorded ? full : plain);
    };
    const auto stream = [&] { return std::to_string(recorded ? lines.number(fields[2], "a stream", anyNumber) : 0); };
    if (is("a", 2, 5)) {
        const std::uint64_t bytes = lines.number(fields[1], "a size", Trace::largestBlock);
        const std::size_t memory = recorded ? lines.number(fields[3], "a memory", builder.memories.size() - 1) : 0;
        const std::size_t budget = recorded ? lines.number(fields[4], "a budget", builder.trace.budgets.size() - 1) : 0;
        builder.allocate(bytes, stream(), memory, budget);
    } else if (is("f", 2, 3)) {
        if (recorded && lines.unterminated() && !builder.hasStream(stream())) {
            lines.fail("its stream may be cut");
        }
        builder.free(lines.number(fields[1], "a block", anyNumber), stream());
    } else if (recorded && fields.size() > 1 && (sameWord(fields[0], "m") || sameWord(fields[0], "b"))) {
        readName(lines, fields[1], sameWord(fields[0], "m") ? builder.memories : builder.trace.budgets);
    } else if (!is("s", 1, 1)) {
        lines.fail(recorded ? "expected `a BYTES STREAM MEMORY BUDGET`, `f BLOCK STREAM`, `s`, or a name"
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
    if (const auto version = lines.number(header[1], "the version", anyNumber);
        version == 0 || version > newestVersion) {
        lines.fail(fmt::format("this MilaCompute reads version {} of the format, and a later one needs a newer release",
                               newestVersion));
    }
    while (lines.next()) {
        try {
            readEvent(lines, true, builder);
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
        readEvent(lines, false, builder);
    }
    return true;
}

} // namespace Mila::Tool
