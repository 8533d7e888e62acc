#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

namespace Mila::Dnn::Compute::Detail::System {

/// A function of NVIDIA's driver, if anyone in the process has loaded that; else null. It loads nothing.
void* functionOfLoadedDriver(const char* name) noexcept;

} // namespace Mila::Dnn::Compute::Detail::System
