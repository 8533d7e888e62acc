#include <Tool/Input.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <fstream>

namespace Mila::Tool {
namespace {

constexpr std::size_t longestLine = 65536;

std::string_view trimmed(std::string_view text, std::string_view junk) {
    const std::size_t first = text.find_first_not_of(junk);
    return first == std::string_view::npos ? std::string_view()
                                           : text.substr(first, text.find_last_not_of(junk) - first + 1);
}

} // namespace

std::string readFile(const std::filesystem::path& path, std::uintmax_t mostBytes) {
    const auto tooLarge = [mostBytes] {
        return std::invalid_argument(fmt::format("the file is larger than the limit of {} MiB", mostBytes >> 20));
    };
    std::string text;
    if (std::filesystem::is_regular_file(path)) {
        text.reserve(std::filesystem::file_size(path) <= mostBytes ? std::filesystem::file_size(path)
                                                                   : throw tooLarge());
    }
    std::ifstream file(path, std::ios::binary);
    for (std::string chunk(longestLine, '\0'); file.read(chunk.data(), std::ssize(chunk)) || file.gcount() > 0;) {
        if (text.append(chunk, 0, static_cast<std::size_t>(file.gcount())).size() > mostBytes) {
            throw tooLarge();
        }
    }
    if (!file.eof()) {
        throw std::invalid_argument(fmt::format("cannot read the file: {}", std::strerror(errno)));
    }
    if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
        throw std::invalid_argument("the file is in UTF-16: save it as UTF-8");
    }
    return text;
}

// After a power cut, a file can end in zeros.
Lines::Lines(std::string_view text) : rest_(text.substr(0, text.find_last_not_of('\0') + 1)) {
    rest_.remove_prefix(rest_.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

bool Lines::next() {
    while (nextOrComment()) {
        if (!comment_) {
            return true;
        }
    }
    return false;
}

bool Lines::nextOrComment() {
    while (!rest_.empty()) {
        if (rest_.front() == '\r' || rest_.front() == '\n') {
            rest_.remove_prefix(rest_.starts_with("\r\n") ? 2 : 1);
            ++number_;
            continue;
        }
        line_ = {rest_.begin(), std::ranges::find_if(rest_, [](char c) { return c == '\n' || c == '\r'; })};
        rest_.remove_prefix(line_.size());
        if (line_.size() > longestLine) {
            fail(fmt::format("a line may have {} bytes at most", longestLine));
        }
        if (const auto content = trimmed(line_, " \t,;\""); !content.empty()) {
            comment_ = content.front() == '#';
            return true;
        }
    }
    return false;
}

const std::vector<std::string_view>& Lines::split(std::string_view separators) {
    fields_.clear();
    const bool quotesGroup = separators.size() == 1; // Else they are a spreadsheet's, around a whole line.
    bool quoted = false;
    for (std::size_t start = 0, at = 0; at <= line_.size(); ++at) {
        if (at == line_.size() || (!quoted && std::ranges::find(separators, line_[at]) != separators.end())) {
            if (const auto field = trimmed(line_.substr(start, at - start), " \t\""); quotesGroup || !field.empty()) {
                fields_.push_back(field);
            }
            start = at + 1;
        } else if (line_[at] == '"') {
            quoted = quotesGroup && !quoted;
        }
    }
    return fields_;
}

void Lines::fail(std::string_view reason) const {
    constexpr std::size_t shown = 60;
    throw std::invalid_argument(fmt::format("line {}: {}: {:?}", number_, reason, line_.substr(0, shown)));
}

std::uint64_t Lines::number(std::string_view field, std::string_view what, std::uint64_t most) const {
    std::uint64_t value = 0;
    const auto [end, error] = std::from_chars(field.data(), field.data() + field.size(), value);
    if (error != std::errc() || end != field.data() + field.size() || value > most) {
        const bool rounded = field.find("E+") != std::string_view::npos || field.find("e+") != std::string_view::npos;
        fail(fmt::format("{} must be a whole number from 0 to {}, in plain digits{}", what, most,
                         rounded ? " (a spreadsheet has rounded this one)" : ""));
    }
    return value;
}

bool sameWord(std::string_view text, std::string_view lower) noexcept {
    return std::ranges::equal(text, lower, {}, lowerCase);
}

} // namespace Mila::Tool
