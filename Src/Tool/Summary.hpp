#pragma once

#include <Mila/Compute/Tensor/Printing.hpp>
#include <Tool/Replay.hpp>

namespace Mila::Tool {

std::string replayAsText(const Trace& trace, const ReplayResult& result);
std::string replayAsJson(const Trace& trace, const ReplayResult& result);

using Dnn::Compute::Detail::bytesAsText;

} // namespace Mila::Tool
