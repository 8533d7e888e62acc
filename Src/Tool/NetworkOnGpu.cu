#include <Tool/Network.hpp>

namespace Mila::Tool {
namespace {

template <class Work> __global__ void forEachIndex(std::size_t count, Work work) {
    if (const std::size_t index = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; index < count) {
        work(index);
    }
}

} // namespace

Training trainOnGpu() {
    static_assert(IsDeviceMemoryResource<CudaDeviceMemoryResource> && IsHighBandwidth<CudaDeviceMemoryResource>);
    const Stream stream;
    return train(CudaDeviceMemoryResource(), stream, [&stream](std::size_t count, const auto& work) {
        constexpr unsigned threads = 128;
        forEachIndex<<<(count + threads - 1) / threads, threads, 0, stream.get()>>>(count, work);
        if (const cudaError_t result = cudaGetLastError(); result != cudaSuccess) {
            throw CudaError(CudaError::Cause::call, cudaGetErrorString(result), result);
        }
    });
}

} // namespace Mila::Tool
