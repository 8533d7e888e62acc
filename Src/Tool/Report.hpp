#pragma once

#include <Tool/Replay.hpp>

namespace Mila::Tool {

/// One self-contained HTML page on where the trace's memory goes. Its plot is of a dry run's first pass.
std::string reportPage(std::string_view title, const Trace& trace, const ReplayOptions& options,
                       const ReplayResult& result);

} // namespace Mila::Tool
