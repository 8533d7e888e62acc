cmake_minimum_required(VERSION 4.4)
project(MilaCompute VERSION 0.1.8 LANGUAGES CXX
        DESCRIPTION "The memory and device layer for C++ deep-learning code")

option(MILA_COMPUTE_CUDA "Build the CUDA back ends, where a toolkit is found" ON)
option(MILA_COMPUTE_MODULES "Build the modules, where the compiler and the generator can" ON)
option(MILA_COMPUTE_TOOL "Build the mila-compute command" ${PROJECT_IS_TOP_LEVEL})
option(MILA_COMPUTE_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(MILA_COMPUTE_INSTALL "Add the install rules" ${PROJECT_IS_TOP_LEVEL})
set(MILA_COMPUTE_PEERS "" CACHE PATH "The folder of the peers' wheels; with it, the benchmarks are built")

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_CXX_STANDARD 20 CACHE STRING "")
  set(CMAKE_CXX_SCAN_FOR_MODULES OFF) # Targets that import turn it on.
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_CXX_EXTENSIONS OFF)
  add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang>:-Wall;-Wextra;-Wshadow;-pedantic-errors>"
                      "$<$<COMPILE_LANG_AND_ID:CXX,MSVC>:/W3>"
                      "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Werror=thread-safety>")
endif()

if(WIN32 AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin) # A program finds its libraries beside itself.
endif()

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Modules.cmake)

if(MILA_COMPUTE_TOOL OR MILA_COMPUTE_TESTS)
  include(cmake/Kernels.cmake)
endif()

add_subdirectory(Src)
if(MILA_COMPUTE_INSTALL)
  include(cmake/Install.cmake)
endif()
if(MILA_COMPUTE_TESTS)
  enable_testing()
  add_subdirectory(Tests)
endif()
