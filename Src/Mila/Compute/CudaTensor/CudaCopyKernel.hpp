// The kernel for strided copies and fills. It is PTX, so the library needs no CUDA compiler.
#pragma once

#include <Mila/Compute/CudaTensor/CudaQueue.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

#include <array>

namespace Mila::Dnn::Compute::Detail {

/// The kernel's argument. Each thread moves one word. Along each axis in turn, it takes its tile from the
/// number of its block, and its place in the tile from the next bits of its own number. Threads that are `inLine`
/// each count as a block.
struct alignas(16) CopyKernelWork {
    struct Axis {
        std::uint64_t count = 0;
        std::uint64_t fromStep = 0;
        std::uint64_t toStep = 0;
        std::uint32_t tiles = 0;
        std::uint32_t tileBits = 0;
        std::uint32_t factor = 0; ///< Below 2^31, n / tiles is (n + (n * factor >> 32)) >> shift.
        std::uint32_t shift = 0;
    };

    std::array<std::byte, 16> value{}; ///< What is stored if `from` is zero.
    Address from = 0;
    Address to = 0;
    std::uint32_t wordBytes = 0;
    std::uint32_t axisCount = 0;
    std::uint32_t inLine = 0;
    std::array<Axis, 8> axes{};
};

/// These queue the kernel and return true, unless it cannot reach the memory, has too few axes or is not loaded.
bool copyByKernel(const CudaQueue& queue, Bytes from, Bytes to, const CopyPlan& plan);
bool fillByKernel(const CudaQueue& queue, Bytes to, std::span<const std::byte> element, const CopyPlan& plan);

/// The other kernel of that module. Nothing can take its place, so this loads it even while the device is busy.
/// Throws `CudaError` if it cannot be loaded.
CUfunction convertKernelIn(const Context& context);

} // namespace Mila::Dnn::Compute::Detail
