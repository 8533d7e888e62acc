#include <Mila/Compute/Sharing/Sharing.hpp>
#include <Mila/Compute/Sharing/Token.hpp>

#include <fmt/format.h>

#include <charconv>

namespace Mila::Dnn::Compute::Detail {
namespace {

std::uint32_t checksumOf(const Token& token) noexcept {
    std::uint64_t sum = 1;
    for (const std::uint64_t word : {token.process, token.secret[0], token.secret[1]}) {
        sum = (sum ^ word) * 0x9E3779B97F4A7C15U;
        sum ^= sum >> 32;
    }
    return static_cast<std::uint32_t>(sum);
}

} // namespace

std::string Token::socketName(std::uint64_t process) { return fmt::format("mila-compute-{:016x}", process); }

std::string Token::text() const {
    return fmt::format("{}{:016x}{:016x}{:016x}{:08x}", prefix, process, secret[0], secret[1], checksumOf(*this));
}

Token Token::parse(std::string_view text) {
    constexpr std::string_view padding = " \t\r\n\xEF\xBB\xBF"; // With a byte order mark.
    constexpr std::size_t wordDigits = 16;
    text.remove_prefix(std::min(text.find_first_not_of(padding), text.size()));
    text = text.substr(0, text.find_last_not_of(padding) + 1);
    const auto alike = [](std::string_view given, std::string_view lower) {
        return std::ranges::equal(given, lower, {}, [](char letter) { return letter | 0x20; });
    };
    if (!alike(text.substr(0, prefix.size()), prefix)) {
        throw SharingError(SharingError::Cause::damaged, fmt::format("this is no token: one starts with {}", prefix));
    }
    Token token;
    for (std::size_t at = prefix.size();
         std::uint64_t* word : {&token.process, token.secret.data(), &token.secret[1]}) {
        const std::string_view digits =
            text.substr(std::min(std::exchange(at, at + wordDigits), text.size()), wordDigits);
        std::from_chars(digits.data(), digits.data() + digits.size(), *word, 16);
    }
    if (!alike(text, token.text())) {
        throw SharingError(SharingError::Cause::damaged, "the token is damaged: it has been cut short or changed");
    }
    return token;
}

} // namespace Mila::Dnn::Compute::Detail
