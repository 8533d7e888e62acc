#pragma once

#include <Mila/Compute/Platform/Compiler.hpp>

#include <atomic>

#define MILA_COMPUTE_QUOTE(text) #text
#define MILA_COMPUTE_QUOTE_VALUE(macro) MILA_COMPUTE_QUOTE(macro)
#ifdef _MSVC_STL_VERSION // Its symbols never meet MinGW's, but their libraries may share a process.
#define MILA_COMPUTE_FAMILY "MilaComputeMicrosoft" MILA_COMPUTE_QUOTE_VALUE(_ITERATOR_DEBUG_LEVEL)
#elif defined(MILA_COMPUTE_ABI)
#define MILA_COMPUTE_FAMILY "MilaCompute" MILA_COMPUTE_QUOTE_VALUE(MILA_COMPUTE_ABI)
#else
#define MILA_COMPUTE_FAMILY "MilaCompute"
#endif

namespace Mila::Dnn::Compute::Detail::System {

/// Every program and shared library that links this library has its own copy of it. All copies in a process find the
/// same pointer here, which starts as null. Copies of different releases or ABIs stay apart, because their objects'
/// layouts may differ.
std::atomic<void*>& findProcessRoot();

} // namespace Mila::Dnn::Compute::Detail::System
