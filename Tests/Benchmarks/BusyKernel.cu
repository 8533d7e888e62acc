#include <Benchmarks/BusyKernel.hpp>
#include <Benchmarks/Measure.hpp>

#include <array>

namespace Busy {
namespace {

/// Tags lie at a block's start and at the multiples of this, so that large blocks which overlap have words in common.
constexpr std::uintptr_t tagStride = 256 << 10;
constexpr unsigned mostBlocks = 8;

struct Work {
    Block blocks[mostBlocks]; // NOLINT(modernize-avoid-c-arrays): device code cannot index a std::array.
    unsigned written = 0; ///< They come first.
    std::uint64_t nanoseconds = 0;
};

__device__ unsigned long long wrong = 0;

__device__ std::uint64_t nanosecondsNow() {
    std::uint64_t now = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/// Calls `visit` on this thread's share of the tagged words.
template <class Visit> __device__ void forTags(const Block& block, Visit visit) {
    const std::size_t skew = reinterpret_cast<std::uintptr_t>(block.pointer) % tagStride;
    for (std::size_t index = threadIdx.x;; index += blockDim.x) {
        const std::size_t offset = index == 0 ? 0 : index * tagStride - skew;
        if (offset + sizeof block.tag > block.bytes) {
            return;
        }
        visit(reinterpret_cast<volatile std::uint32_t*>(static_cast<char*>(block.pointer) + offset));
    }
}

/// Each group of threads has one block of memory.
__global__ void tagSpinAndCheck(const Work work) {
    const std::uint64_t start = nanosecondsNow();
    const Block block = work.blocks[blockIdx.x];
    if (blockIdx.x < work.written) {
        forTags(block, [&](volatile std::uint32_t* word) { *word = block.tag; });
    }
    while (threadIdx.x == 0 && nanosecondsNow() - start < work.nanoseconds) {
    }
    __syncthreads();
    forTags(block, [&](const volatile std::uint32_t* word) {
        if (*word != block.tag) {
            atomicAdd(&wrong, 1);
        }
    });
}

} // namespace

void launch(cudaStream_t stream, unsigned microseconds, std::span<const Block> written, std::span<const Block> read) {
    const auto count = static_cast<unsigned>(written.size() + read.size());
    require(count > mostBlocks);
    Work work;
    std::copy(read.begin(), read.end(), std::copy(written.begin(), written.end(), work.blocks));
    work.written = static_cast<unsigned>(written.size());
    work.nanoseconds = std::uint64_t{1000} * microseconds;
    // This form returns its own status. The last error may be that of an allocator's failed attempt.
    std::array<void*, 1> arguments{&work};
    require(cudaLaunchKernel(tagSpinAndCheck, std::max(count, 1U), 256, arguments.data(), 0, stream));
}

std::uint64_t wrongWords() {
    unsigned long long count = 0;
    require(cudaDeviceSynchronize());
    require(cudaMemcpyFromSymbol(&count, wrong, sizeof count));
    return count;
}

} // namespace Busy
