#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

/// Marks a function that kernels may call too.
#ifdef __CUDACC__
#define MILA_COMPUTE_ANYWHERE __host__ __device__
#else
#define MILA_COMPUTE_ANYWHERE
#endif
