#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <cstddef>
#include <functional>

namespace Mila::Dnn::Compute {

/// Called during a long call, on its thread, with the bytes done and in all. An exception from it ends the call.
using Progress = std::function<void(std::size_t done, std::size_t total)>;

} // namespace Mila::Dnn::Compute
