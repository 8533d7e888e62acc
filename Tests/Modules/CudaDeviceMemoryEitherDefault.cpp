// A file that sees no header of CUDA's may be compiled for either default stream, and is safe on both.
#include <Support/Gpu.hpp>

#include <thread>

import Compute.CudaDeviceMemoryResourceTraits;

int main() {
    constexpr std::size_t bytes = 1 << 20;
    const Mila::Dnn::Compute::CudaDeviceMemoryResource memory(0);
    for (const std::uintptr_t handle : {1U, 2U}) {
        void* block = memory.allocateAsync(bytes, nullptr);
        const Gpu::Gate gate(reinterpret_cast<CUstream_st*>(handle)); // NOLINT(performance-no-int-to-ptr)
        memory.deallocateAsync(block, bytes, nullptr);
        void* others = nullptr;
        std::thread([&] { others = memory.allocateAsync(bytes, nullptr); }).join();
        if (others == block) {
            return 1;
        }
    }
}
