#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <cstddef>
#include <optional>

/// How much the system lets this process have.
namespace Mila::Dnn::Compute::Detail::System {

/// The machine's memory. Where the system does not say, more than any machine has.
std::size_t totalMemory() noexcept;

/// What the process could still touch before the machine or one of its control groups runs out, where that is known.
std::optional<std::size_t> availableMemory();

/// What is left under the limit on address space, if there is one.
std::optional<std::size_t> addressRoom();

} // namespace Mila::Dnn::Compute::Detail::System
