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

    /// Steps to the next line that is no comment; the second stops at those too.
    bool next();
    bool nextOrComment();
    [[nodiscard]] bool comment() const noexcept { return comment_; }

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
    bool comment_ = false;
    std::vector<std::string_view> fields_;
};

/// Whatever the locale.
constexpr char lowerCase(char letter) noexcept {
    return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
}

/// `lower` is in lower case.
bool sameWord(std::string_view text, std::string_view lower) noexcept;

} // namespace Mila::Tool
