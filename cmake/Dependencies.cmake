# Finds what the build needs, and fetches what is not installed.
include(FetchContent)

# mila_compute_need(PACKAGE OWNER/REPOSITORY TAG [find_package arguments])
macro(mila_compute_need package repository tag)
  FetchContent_Declare(${package} SYSTEM URL https://github.com/${repository}/archive/refs/tags/${tag}.tar.gz
                       FIND_PACKAGE_ARGS ${ARGN})
  FetchContent_MakeAvailable(${package})
endmacro()

find_package(Threads REQUIRED)
mila_compute_need(fmt fmtlib/fmt 12.2.0 9 CONFIG)
mila_compute_need(nlohmann_json nlohmann/json v3.12.0 3.11 CONFIG)

set(MilaCompute_HAS_CUDA OFF)
if(MILA_COMPUTE_CUDA)
  find_package(CUDAToolkit 12.5 QUIET)
  set(MilaCompute_HAS_CUDA ${CUDAToolkit_FOUND})
endif()
if(MilaCompute_HAS_CUDA)
  message(STATUS "MilaCompute: building with CUDA ${CUDAToolkit_VERSION}")
else()
  message(STATUS "MilaCompute: no CUDA toolkit of 12.5 or later; building the CPU back end alone")
endif()
set(MilaCompute_HAS_CUDA ${MilaCompute_HAS_CUDA} CACHE INTERNAL "")
