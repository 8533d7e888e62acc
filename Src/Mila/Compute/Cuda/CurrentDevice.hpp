#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#include <memory>

namespace Mila::Dnn::Compute {

/// This thread's current device, which is the default wherever an ordinal may be given. It makes no context.
int currentDevice();

namespace Detail {

/// The device that holds CUDA memory.
int deviceOf(const void* pointer);

/// Makes the device current until the result is destroyed.
[[nodiscard]] std::shared_ptr<void> bindDevice(int device);

} // namespace Detail
} // namespace Mila::Dnn::Compute
