#pragma once

#include <Tool/Trace.hpp>

namespace Mila::Tool {

/// Lists the devices and the traits, trains a network, and replays the trace. False if the network did not learn.
bool demo(const Trace& trace);

} // namespace Mila::Tool
