#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace Mila::Dnn::Compute::Detail {

/// Names an export. Anyone can list the machine's sockets, so only the secret opens it.
struct Token {
    using Secret = std::array<std::uint64_t, 2>;
    static constexpr std::string_view prefix = "mila1-";

    /// Skips what an editor or a shell may have put around it. Throws `SharingError`.
    static Token parse(std::string_view text);

    static std::string socketName(std::uint64_t process);

    [[nodiscard]] std::string text() const;

    std::uint64_t process = 0; ///< A random number.
    Secret secret{};
};

} // namespace Mila::Dnn::Compute::Detail
