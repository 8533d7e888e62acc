#include <Support/Gpu.hpp>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

namespace Gpu {
namespace {

enum GateState : std::uint8_t { closed, opened, gaveUp };

__device__ unsigned long long wrong = 0;

// Loading a kernel on first use, or sharing a hardware queue, would wait behind a closed gate.
const int configured = setenv("CUDA_MODULE_LOADING", "EAGER", 1) + setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);

void require(cudaError_t result) {
    if (result != cudaSuccess) {
        throw std::runtime_error(cudaGetErrorString(result));
    }
}

template <bool Writes> __global__ void pattern(std::uint64_t* words, std::size_t count, std::uint64_t seed) {
    for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count;
         i += std::size_t{gridDim.x} * blockDim.x) {
        if (const std::uint64_t value = seed * 0x9E3779B97F4A7C15U + i; Writes) {
            words[i] = value;
        } else if (words[i] != value) {
            atomicAdd(&wrong, 1);
        }
    }
}

template <bool Writes> void launch(const void* block, std::size_t bytes, std::uint64_t seed, cudaStream_t stream) {
    const auto blocks = static_cast<unsigned>(std::min<std::size_t>(bytes / 8192 + 1, 4096));
    pattern<Writes><<<blocks, 256, 0, stream>>>(static_cast<std::uint64_t*>(const_cast<void*>(block)), bytes / 8, seed);
    require(cudaGetLastError());
}

__global__ void trap() { __trap(); }

__global__ void spin(volatile int* state) {
    for (int waited = 0; *state == closed; ++waited) {
        __nanosleep(100'000);
        if (waited > 200'000) {
            *state = gaveUp;
        }
    }
}

} // namespace

void write(void* block, std::size_t bytes, std::uint64_t seed, cudaStream_t stream) {
    launch<true>(block, bytes, seed, stream);
}
void check(const void* block, std::size_t bytes, std::uint64_t seed, cudaStream_t stream) {
    launch<false>(block, bytes, seed, stream);
}

std::uint64_t wrongWords() {
    unsigned long long count = 0;
    const unsigned long long zero = 0;
    require(cudaDeviceSynchronize());
    require(cudaMemcpyFromSymbol(&count, wrong, sizeof count));
    require(cudaMemcpyToSymbol(wrong, &zero, sizeof zero));
    require(cudaDeviceSynchronize());
    return count;
}

void fault(cudaStream_t stream) { trap<<<1, 1, 0, stream>>>(); }

Gate::Gate(cudaStream_t stream) {
    void* flag = nullptr;
    require(cudaHostAlloc(&flag, sizeof(int), cudaHostAllocMapped));
    state_.reset(new (flag) std::atomic<int>(closed),
                 [](void* /*kept, since freeing it would wait for the device*/) {});
    spin<<<1, 1, 0, stream>>>(static_cast<int*>(flag));
    require(cudaGetLastError());
}

bool Gate::open() { return state_->exchange(opened) != gaveUp; }

Simulation* simulation() { return nullptr; }

} // namespace Gpu
