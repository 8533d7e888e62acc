// Every header starts from this one.
//
// The library's objects hold the standard library's, whose layout differs between ABIs. Under any but the usual one,
// the library's symbols get other names, so that the loader never joins copies that disagree.
#pragma once

#include <cstddef>

// A missing file ends the compilation at once, where `#error` alone would be followed by hundreds more.
#if (defined(_MSVC_LANG) ? _MSVC_LANG : __cplusplus) < 202002L
#include "MilaCompute needs C++20 or later; older code can use mila_compute.h"
#endif

#if defined(_MSVC_STL_VERSION)
#if _ITERATOR_DEBUG_LEVEL != 0
#define MILA_COMPUTE_ABI DebugContainers
#endif
#elif !defined(__GLIBCXX__)
#define MILA_COMPUTE_ABI OtherStandardLibrary
#elif defined(_GLIBCXX_DEBUG) && _GLIBCXX_USE_CXX11_ABI
#define MILA_COMPUTE_ABI DebugContainers
#elif defined(_GLIBCXX_DEBUG)
#define MILA_COMPUTE_ABI DebugContainersOldAbi
#elif !_GLIBCXX_USE_CXX11_ABI
#define MILA_COMPUTE_ABI OldAbi
#endif

#ifdef MILA_COMPUTE_ABI
// `namespace Mila::Dnn::Compute` reopens this one from now on.
namespace Mila::Dnn::inline MILA_COMPUTE_ABI::Compute {}
#endif
