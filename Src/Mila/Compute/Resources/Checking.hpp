#pragma once

#include <Mila/Compute/Pool/Pool.hpp>

namespace Mila::Dnn::Compute::Detail {

/// Whether `MILA_COMPUTE_CHECK` asks for each block to be an allocation of its own, which sanitizers can see.
bool checking();

/// Lists the pool's live blocks as the process ends, if `checking`. The pool must never be destroyed.
void listLeaksAtExit(Pool& pool);

} // namespace Mila::Dnn::Compute::Detail
