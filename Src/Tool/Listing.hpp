// What `mila-compute checkpoint` prints.
#pragma once

#include <Mila/Compute/Checkpoint/Checkpoint.hpp>

namespace Mila::Tool {

std::string checkpointAsText(const Dnn::Compute::Checkpoint& checkpoint);
std::string checkpointAsJson(const Dnn::Compute::Checkpoint& checkpoint);

} // namespace Mila::Tool
