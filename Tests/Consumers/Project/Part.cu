#include <Mila/Compute/Compute.hpp>

using namespace Mila::Dnn::Compute;

__global__ void setFirst(TensorView<float, CudaDeviceMemoryResource> view) { view(0) = 1; }

void* allocateInPart() {
    if (cudaIsAvailable()) {
        const Stream stream;
        TensorBuffer<float, CudaDeviceMemoryResource> buffer(1, {}, stream);
        setFirst<<<1, 1, 0, stream.get()>>>(buffer.view());
    }
    return CpuMemoryResource().allocate(7);
}
