// The library by header, or with THROUGH_MODULE through the module. GCC needs every other header to come before it.
#pragma once

#ifdef THROUGH_MODULE
import Compute;
inline constexpr const char* column = "Mila module";
#else
#include <Mila/Compute/Compute.hpp>
inline constexpr const char* column = "Mila";
#endif
