// RMM's containers, and so cuDF's and cuML's, on the pool.
#include <Mila/Compute/Interop/Rmm.hpp>

#include <rmm/cuda_stream.hpp>
#include <rmm/device_buffer.hpp>

using namespace Mila::Dnn::Compute;

int main() {
    useInRmm(0);

    const rmm::cuda_stream stream;
    const rmm::device_buffer buffer(1000, stream);
    return CudaDeviceMemoryResource(0).statistics().liveBytes == 1000 ? 0 : 1;
}
