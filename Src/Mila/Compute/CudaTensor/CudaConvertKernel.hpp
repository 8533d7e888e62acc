// The kernel that converts between the floating-point types.
#pragma once

#include <Mila/Compute/CudaTensor/CudaQueue.hpp>
#include <Mila/Compute/Tensor/Transfers.hpp>

#include <string>

namespace Mila::Dnn::Compute::Detail {

/// The kernel's argument. Each thread converts `lanes` neighbours.
struct alignas(16) ConvertKernelWork {
    static constexpr std::size_t lanes = 8;

    Address from = 0;
    Address to = 0;
    std::uint64_t count = 0;
    std::uint64_t inVectors = 0; ///< So many elements are moved `lanes` at a time, and the rest one by one.
    std::uint32_t fromType = 0; ///< An `ElementType`.
    std::uint32_t toType = 0;
};

/// Its PTX, which joins that of the copy kernel in one module.
std::string convertKernelText();

void convertByKernel(const CudaQueue& queue, const Conversion& conversion);

} // namespace Mila::Dnn::Compute::Detail
