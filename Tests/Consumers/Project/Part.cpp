#include <Mila/Compute/Resources/CpuMemoryResource.hpp>

void* allocateInPart() { return Mila::Dnn::Compute::CpuMemoryResource().allocate(7); }
