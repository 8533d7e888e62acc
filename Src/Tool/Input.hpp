#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

/// Text files as users save them.
namespace Mila::Tool {

/// Throws `std::invalid_argument` for a file that cannot be read or is larger than `mostBytes`.
std::string readFile(const std::filesystem::path& path, std::uintmax_t mostBytes);

/// Walks over the lines that hold anything, whatever ends them.
class Lines {
public:
    explicit Lines(std::string_view text);

    bool next();

    /// Splits the line at any of `separators` outside double quotes, and trims each field.
    const std::vector<std::string_view>& split(std::string_view separators);

    [[nodiscard]] std::string_view text() const noexcept { return line_; }

    /// Whether the file ends within this line.
    [[nodiscard]] bool unterminated() const noexcept { return rest_.empty(); }

    /// Throws `std::invalid_argument`, with the line's number and start.
    [[noreturn]] void fail(std::string_view reason) const;

    /// A field as a number from 0 to `most`. `what` names it in the message.
    [[nodiscard]] std::uint64_t number(std::string_view field, std::string_view what, std::uint64_t most) const;

private:
    std::string_view rest_;
    std::string_view line_;
    std::size_t number_ = 1;
    std::vector<std::string_view> fields_;
};

/// `lower` is in lower case.
bool sameWord(std::string_view text, std::string_view lower) noexcept;

} // namespace Mila::Tool
