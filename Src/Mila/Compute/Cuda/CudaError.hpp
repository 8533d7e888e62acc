#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace Mila::Dnn::Compute {

/// A CUDA call failed, or CUDA cannot be used. The message names the cause.
class CudaError : public std::runtime_error {
public:
    enum class Cause : std::uint8_t {
        call, ///< A call failed; `code()` says how.
        noDriver,
        oldDriver,
        noDevice,
        badOrdinal,
        otherToolkit, ///< The runtime is of another major version than the library was built for.
        forked,
        notBuilt ///< The library was built without CUDA.
    };

    CudaError(Cause cause, const std::string& message, int code = 0)
        : std::runtime_error(message), cause_(cause), code_(code) {}

    [[nodiscard]] Cause cause() const noexcept { return cause_; }

    /// CUDA's number for the error, or 0.
    [[nodiscard]] int code() const noexcept { return code_; }

private:
    Cause cause_;
    int code_;
};

namespace Detail {

/// Only a build without a CUDA toolkit has it.
[[noreturn]] void refuseWithoutCuda();

} // namespace Detail
} // namespace Mila::Dnn::Compute
