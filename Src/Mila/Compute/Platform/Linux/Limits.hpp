#pragma once

#include <Mila/Compute/Platform/Limits.hpp>

#include <string>

namespace Mila::Dnn::Compute::Detail::System {

/// `availableMemory`, by the folders `proc` and `sys` under `root`.
std::optional<std::size_t> availableMemoryUnder(const std::string& root);

/// Whether writable memory counts against a limit even while no page of it is in use.
bool chargesForWritableSpace() noexcept;

} // namespace Mila::Dnn::Compute::Detail::System
