// The number types beside CUDA's own, in a kernel.
#include <Support/Cuda.hpp>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

namespace InElementsOnGpuTest {

using ElementsOnGpu = GpuTest;

__global__ void countDifferences(unsigned* differences) {
    const float value = __uint_as_float((blockIdx.x * blockDim.x + threadIdx.x) << 8);
    const bool same = Half(value).bits == __half_as_ushort(__float2half_rn(value)) &&
                      BFloat16(value).bits == __bfloat16_as_ushort(__float2bfloat16_rn(value)) &&
                      Fp8E4M3(value).bits == __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3) &&
                      Fp8E5M2(value).bits == __nv_cvt_float_to_fp8(value, __NV_NOSAT, __NV_E5M2) &&
                      Half(value) == __half2float(__float2half_rn(value));
    if (!same && !isnan(value)) {
        atomicAdd(differences, 1);
    }
}

TEST_F(ElementsOnGpu, RoundAsCudasTypesDo) {
    TensorBuffer<unsigned, CudaManagedMemoryResource> differences(1);
    differences(0) = 0;
    countDifferences<<<1 << 16, 256>>>(differences.data());
    EXPECT_CUDA(cudaDeviceSynchronize());
    EXPECT_EQ(differences(0), 0U);
}

} // namespace InElementsOnGpuTest
