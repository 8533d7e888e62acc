#pragma once

#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>
#include <Mila/Compute/Tensor/TensorBuffer.hpp>

#include <cublas_v2.h>

namespace Mila::Dnn::Compute {

/// Puts a cuBLAS handle on a stream, with a pooled workspace. The handle and the stream must outlive it,
/// and the handle must stay on that stream meanwhile.
class CublasWorkspace {
public:
    /// The default size is what cuBLAS recommends from Hopper on.
    CublasWorkspace(cublasHandle_t handle, const StreamRef& stream,
                    const ResourceRef<CudaDeviceMemoryResource>& resource = {},
                    std::size_t bytes = 32 * Detail::mebibyte)
        : handle_(handle), stream_(stream.get()), memory_(bytes, resource, stream) {
        check(cublasSetStream(handle, stream_));
        check(cublasSetWorkspace(handle, memory_.data(), bytes));
    }

    CublasWorkspace(const CublasWorkspace&) = delete;
    CublasWorkspace& operator=(const CublasWorkspace&) = delete;

    /// Setting the stream takes the handle back to its own workspace.
    ~CublasWorkspace() { cublasSetStream(handle_, stream_); }

private:
    static void check(cublasStatus_t status) {
        if (status != CUBLAS_STATUS_SUCCESS) {
            throw CudaError(CudaError::Cause::call,
                            std::string("cuBLAS refused a workspace: ") + cublasGetStatusString(status));
        }
    }

    cublasHandle_t handle_;
    cudaStream_t stream_;
    TensorBuffer<std::byte, CudaDeviceMemoryResource> memory_;
};

} // namespace Mila::Dnn::Compute
