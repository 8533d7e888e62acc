// What `mila-compute checkpoint` prints.
#pragma once

#include <Mila/Compute/Checkpoint/Checkpoint.hpp>

namespace Mila::Tool {

/// What the device's pool would hold with all the tensors loaded, by a dry run.
std::size_t bytesOnGpu(const Dnn::Compute::Checkpoint& checkpoint);

std::string checkpointAsText(const Dnn::Compute::Checkpoint& checkpoint);
std::string checkpointAsJson(const Dnn::Compute::Checkpoint& checkpoint);

} // namespace Mila::Tool
