#pragma once

#include <Tool/Replay.hpp>

namespace Mila::Tool {

std::string replayAsText(const Trace& trace, const ReplayResult& result);
std::string replayAsJson(const Trace& trace, const ReplayResult& result);

/// As "1.50 GiB".
std::string bytesAsText(std::size_t bytes);

} // namespace Mila::Tool
