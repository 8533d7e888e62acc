// Comes first in each CUDA file. Under nvcc, fmt 12.2 takes a stand-in for 128-bit integers that does not compile.
#pragma once

#pragma push_macro("__NVCC__")
#undef __NVCC__
#include <fmt/base.h>
#pragma pop_macro("__NVCC__")
