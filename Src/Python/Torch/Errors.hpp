#pragma once

#include "Names.hpp"

namespace Mila::Python {

/// For a handler that has caught `error`. PyTorch has its own exception for a failure of CUDA's.
[[noreturn]] inline void rethrowForTorch(const CudaError& error) {
    if (error.code() == 0) {
        throw;
    }
    throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, error.code(), c10::str("CUDA error: ", error.what()));
}

} // namespace Mila::Python
