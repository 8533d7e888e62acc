// The CSV files of RMM's logging resource: Thread,Time,Action,Pointer,Size,Stream.
#include <Tool/TraceBuilder.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

namespace Mila::Tool {
namespace {

constexpr std::string_view startsAsComment = "this is a row, but starts as a comment does: remove it, or the #";

std::size_t columnOf(const std::vector<std::string_view>& header, std::string_view name) {
    return static_cast<std::size_t>(std::ranges::find_if(header, [name](auto field) { return sameWord(field, name); }) -
                                    header.begin());
}

/// One spelling for each address: lower case, with no prefix and no leading zeros.
std::string addressOf(const Lines& lines, std::string_view field) {
    std::string digits(sameWord(field, "(nil)") ? "0" : field.substr(sameWord(field.substr(0, 2), "0x") ? 2 : 0));
    if (digits.empty() || digits.find_first_not_of("0123456789abcdefABCDEF") != std::string::npos) {
        lines.fail("a pointer or a stream must be a hexadecimal number, as RMM wrote it");
    }
    std::ranges::transform(digits, digits.begin(), lowerCase);
    digits.erase(0, digits.find_first_not_of('0'));
    return digits.empty() ? "0" : "0x" + digits;
}

bool isAction(std::string_view field) {
    return sameWord(field, "allocate") || sameWord(field, "free") || sameWord(field, "allocate failure");
}

bool hasAction(const std::vector<std::string_view>& fields) {
    constexpr std::size_t leastColumns = 4;
    return fields.size() >= leastColumns && std::ranges::any_of(fields, isAction);
}

class RmmReader {
public:
    RmmReader(Lines& lines, char separator, TraceBuilder& builder)
        : lines_(&lines), separator_(separator), builder_(&builder) {
        readHeader();
    }

    void readLine() {
        const auto& row = split();
        if (lines_->comment()) {
            if (hasAction(row)) {
                lines_->fail(startsAsComment);
            }
        } else if (columnOf(row, "action") < row.size()) { // Logs that were joined repeat the header.
            readHeader();
        } else if (lines_->unterminated() && !whole(row)) {
            builder_->trace.cutShort = true;
        } else if (row.size() < needed_ ||
                   std::ranges::any_of(row | std::views::drop(columns_), [](auto field) { return !field.empty(); })) {
            lines_->fail(fmt::format("a row needs {} columns, as the header has", columns_));
        } else {
            readRow(row);
        }
    }

private:
    const std::vector<std::string_view>& split() { return lines_->split({&separator_, 1}); }

    void readHeader() {
        const auto& header = split();
        columns_ = header.size();
        needed_ = 0;
        const auto need = [&](std::string_view name) {
            if (columnOf(header, name) == header.size()) {
                lines_->fail(fmt::format("an RMM log needs a column named {:?}", name));
            }
            needed_ = std::max(needed_, columnOf(header, name) + 1);
            return columnOf(header, name);
        };
        action_ = need("action");
        pointer_ = need("pointer");
        size_ = need("size");
        stream_ = need("stream");
        thread_ = columnOf(header, "thread");
        freed_.clear();
    }

    /// RMM ends each row, but an editor may drop the last ending. The row is then whole if what it ends with cannot be
    /// cut.
    [[nodiscard]] bool whole(const std::vector<std::string_view>& row) const {
        constexpr std::size_t longestHandle = 14; // "0x" and 48 bits.
        if (row.size() != needed_) {
            return row.size() > needed_;
        }
        const std::string_view last = row.back();
        return stream_ + 1 == needed_ &&
               (spellings_.contains(last) || last.size() >= longestHandle || (spellings_.empty() && last == "0"));
    }

    /// The legacy stream has two handles, and the per-thread stream's is another stream in each thread.
    std::string streamOf(const std::vector<std::string_view>& row) {
        const std::string handle = addressOf(*lines_, row[stream_]);
        spellings_.insert(row[stream_]);
        if (handle == "0x2" && thread_ < std::min(columns_, row.size())) {
            return fmt::format("default of thread {}", row[thread_]);
        }
        return handle == "0x1" ? "0" : handle;
    }

    void readRow(const std::vector<std::string_view>& row) {
        if (!isAction(row[action_])) {
            lines_->fail("the action must be `allocate`, `free` or `allocate failure`");
        }
        const std::string stream = streamOf(row);
        if (sameWord(row[action_], "allocate failure")) {
            ++builder_->trace.failedAllocations;
            return;
        }
        const bool frees = sameWord(row[action_], "free");
        const std::uint64_t bytes = lines_->number(row[size_], "a size", Trace::largestBlock);
        const std::string address = addressOf(*lines_, row[pointer_]);
        if (address == "0") { // Null answers a request for nothing.
            if (!frees && bytes != 0) {
                lines_->fail("an allocation that has a size needs a pointer");
            }
        } else if (frees) {
            free(address, bytes, stream);
        } else if (!live_.emplace(address, builder_->allocate(bytes, stream))
                        .second) { // RMM logs a free before it frees.
            lines_->fail("this pointer is still live: rows are missing, or out of order");
        }
    }

    void free(const std::string& address, std::uint64_t bytes, std::string_view stream) {
        const bool seen = !freed_.insert(address).second;
        if (const auto block = live_.extract(address)) {
            builder_->free(block.mapped(), stream);
        } else if (seen) {
            lines_->fail("this pointer was freed before: rows are missing, or out of order");
        } else {
            builder_->freeEarlier(bytes, stream);
        }
    }

    Lines* lines_;
    char separator_;
    TraceBuilder* builder_;
    std::size_t columns_ = 0;
    std::size_t needed_ = 0; ///< Up to the last column that is read.
    std::size_t action_ = 0;
    std::size_t pointer_ = 0;
    std::size_t size_ = 0;
    std::size_t stream_ = 0;
    std::size_t thread_ = 0;
    std::unordered_map<std::string, std::uint32_t> live_;
    std::unordered_set<std::string> freed_;
    std::unordered_set<std::string_view> spellings_; ///< Of streams.
};

} // namespace

bool readRmmLog(Lines& lines, TraceBuilder& builder) {
    constexpr int titleLines = 10;
    std::optional<Lines> commentedRow;
    for (int line = 0; line <= titleLines && lines.nextOrComment(); line += lines.comment() ? 0 : 1) {
        for (const char separator : {',', ';', '\t', '|'}) {
            const auto& fields = lines.split({&separator, 1});
            if (lines.comment()) {
                commentedRow = hasAction(fields) ? lines : commentedRow;
            } else if (hasAction(fields)) {
                lines.fail("an RMM log's header must come before its rows");
            } else if (fields.size() > 1 && columnOf(fields, "action") < fields.size()) {
                if (commentedRow) {
                    commentedRow->fail(startsAsComment);
                }
                for (RmmReader reader(lines, separator, builder); lines.nextOrComment();) {
                    reader.readLine();
                }
                return true;
            }
        }
    }
    return false;
}

} // namespace Mila::Tool
