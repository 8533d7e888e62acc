#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <cstddef>
#include <new>
#include <optional>
#include <stdexcept>
#include <string_view>

namespace Mila::Dnn::Compute {

/// A request that cannot be met. The pool goes on working.
class OutOfMemory : public std::bad_alloc {
public:
    struct Figures {
        std::size_t requestedBytes = 0;
        std::size_t liveBytes = 0;
        std::size_t heldBytes = 0;
        std::optional<std::size_t> freeBytes; ///< Outside the pool, where that is known.
        std::optional<std::size_t> limitBytes;
    };

    OutOfMemory(std::string_view memoryName, const Figures& figures);

    [[nodiscard]] const char* what() const noexcept override { return message_.what(); }
    [[nodiscard]] const Figures& figures() const noexcept { return figures_; }

private:
    std::runtime_error message_; // A string that is copied without throwing.
    Figures figures_;
};

} // namespace Mila::Dnn::Compute
