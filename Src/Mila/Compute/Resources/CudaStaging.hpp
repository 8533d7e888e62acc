#pragma once

#include <Mila/Compute/Pool/PageSource.hpp>

namespace Mila::Dnn::Compute::Detail {

/// Carries out a large transfer between pageable memory and a device, through a ring of pinned memory. Several threads
/// copy on one side of it while the link serves the other. It returns when every byte has arrived, and waits for no
/// other work. `progress` is not told of the end.
void stage(const PageSource::Transfer& transfer, int device);

} // namespace Mila::Dnn::Compute::Detail
