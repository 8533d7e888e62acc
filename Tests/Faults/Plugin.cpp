// A shared object with its own hidden copy of the library.
#include <Mila/Compute/Resources/CpuMemoryResource.hpp>
#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>

using namespace Mila::Dnn::Compute;

extern "C" MILA_COMPUTE_EXPORT void* allocateInPlugin(bool onDevice, std::size_t bytes) {
    return onDevice ? CudaDeviceMemoryResource().allocate(bytes) : CpuMemoryResource().allocate(bytes);
}
