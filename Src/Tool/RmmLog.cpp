// The CSV files of RMM's logging resource: Thread,Time,Action,Pointer,Size,Stream.
#include <Tool/TraceBuilder.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

namespace Mila::Tool {
namespace {

std::size_t columnOf(const std::vector<std::string_view>& header, std::string_view name) {
    return static_cast<std::size_t>(std::ranges::find_if(header, [name](auto field) { return sameWord(field, name); }) -
                                    header.begin());
}

/// One spelling for each address: lower case, with no prefix and no leading zeros.
std::string addressOf(const Lines& lines, std::string_view field) {
    std::string digits(sameWord(field, "(nil)") ? "" : field.substr(sameWord(field.substr(0, 2), "0x") ? 2 : 0));
    if (field.empty() || !std::ranges::all_of(digits, [](unsigned char c) { return std::isxdigit(c) != 0; })) {
        lines.fail("a pointer or a stream must be a hexadecimal number, as RMM wrote it");
    }
    std::ranges::transform(digits, digits.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
    digits.erase(0, digits.find_first_not_of('0'));
    return digits.empty() ? "0" : "0x" + digits;
}

} // namespace

char rmmSeparator(Lines& lines) {
    for (const char separator : {',', ';', '\t', '|'}) {
        if (const auto& header = lines.split({&separator, 1}); columnOf(header, "action") < header.size()) {
            return separator;
        }
    }
    return 0;
}

void readRmmLog(Lines& lines, char separator, TraceBuilder& builder) {
    const auto header = lines.split({&separator, 1});
    std::size_t columns = 0;
    const auto need = [&](std::string_view name) {
        if (columnOf(header, name) == header.size()) {
            lines.fail(fmt::format("an RMM log needs a column named {:?}", name));
        }
        columns = std::max(columns, columnOf(header, name) + 1);
        return columnOf(header, name);
    };
    const std::size_t action = need("action");
    const std::size_t pointer = need("pointer");
    const std::size_t size = need("size");
    const std::size_t stream = need("stream");

    std::unordered_map<std::string, std::uint32_t> live;
    while (lines.next()) {
        const auto& row = lines.split({&separator, 1});
        if (row.size() < columns || row[columns - 1].empty()) {
            builder.trace.cutShort = lines.unterminated();
            if (!builder.trace.cutShort) {
                lines.fail(fmt::format("a row needs {} columns", columns));
            }
        } else if (sameWord(row[action], "allocate")) {
            const std::uint64_t bytes = lines.number(row[size], "a size", Trace::largestBlock);
            if (const std::string address = addressOf(lines, row[pointer]);
                address != "0") { // Null answers a request for nothing.
                const std::string queue = addressOf(lines, row[stream]);
                // RMM logs a free before it frees, so a live address cannot come again.
                if (!live.emplace(address, builder.allocate(bytes, queue)).second) {
                    lines.fail("this pointer is still live: rows are missing, or out of order");
                }
            }
        } else if (sameWord(row[action], "free")) {
            const std::string address = addressOf(lines, row[pointer]);
            if (const auto block = live.extract(address)) {
                builder.free(block.mapped(), addressOf(lines, row[stream]));
            } else if (address != "0") {
                ++builder.trace.unmatchedFrees;
            }
        } else if (sameWord(row[action], "allocate failure")) {
            ++builder.trace.failedAllocations;
        } else if (!sameWord(row[action], "action")) { // Logs that were joined repeat the header.
            lines.fail("the action must be `allocate`, `free` or `allocate failure`");
        }
    }
}

} // namespace Mila::Tool
