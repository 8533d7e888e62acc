#pragma once

namespace Mila::Tool {

/// Shows the memory side of an inference engine, on the GPU if there is one. False if a byte comes back wrong.
bool serveSmallModel();

} // namespace Mila::Tool
