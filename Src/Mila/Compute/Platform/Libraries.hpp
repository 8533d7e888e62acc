#pragma once

#include <Mila/Compute/Platform/System.hpp>

namespace Mila::Dnn::Compute::Detail::System {

inline constexpr const char* driverFile = isWindows ? "nvcuda.dll" : "libcuda.so.1";

/// A function of NVIDIA's driver, if anyone in the process has loaded that; else null. It loads nothing.
void* functionOfLoadedDriver(const char* name) noexcept;

} // namespace Mila::Dnn::Compute::Detail::System
