// What only some compilers and processors can be told.
#pragma once

#include <Mila/Compute/Platform/Abi.hpp>

#if defined(__x86_64__) && defined(__GNUC__)
/// Marks a function that may use AVX2 and F16C, and has all that it calls compiled so too.
#define MILA_COMPUTE_WIDE_VECTORS [[gnu::target("avx2,f16c"), gnu::flatten]]

namespace Mila::Dnn::Compute::Detail {

inline bool hasWideVectors() noexcept { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c"); }

} // namespace Mila::Dnn::Compute::Detail
#endif
