// A matrix product, with cuBLAS's workspace from the pool.
#include <Mila/Compute/Compute.hpp>
#include <Mila/Compute/Interop/Cublas.hpp>

using namespace Mila::Dnn::Compute;

int main() {
    constexpr int side = 512;
    const Stream stream;
    TensorBuffer<float, CudaDeviceMemoryResource, 2> ones({side, side}, {}, stream);
    TensorBuffer<float, CudaDeviceMemoryResource, 2> product({side, side}, {}, stream);
    fill(ones, 1, stream);

    cublasHandle_t handle = nullptr;
    cublasCreate(&handle);
    {
        const CublasWorkspace workspace(handle, stream);
        const float one = 1;
        const float zero = 0;
        cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, side, side, side, &one, ones.data(), side, ones.data(), side,
                    &zero, product.data(), side);
    }
    cublasDestroy(handle);

    TensorBuffer<float, CpuMemoryResource, 2> result({side, side});
    copy(product, result, stream);
    return result(7, 7) == side ? 0 : 1;
}
