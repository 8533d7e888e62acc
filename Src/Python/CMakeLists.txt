cmake_minimum_required(VERSION 3.25...4.1)
project(MilaComputePython LANGUAGES CXX)

if(NOT TARGET Mila::Compute)
  set(MILA_COMPUTE_MODULES OFF)
  add_subdirectory(../.. library)
endif()
if(NOT MilaCompute_HAS_CUDA)
  message(FATAL_ERROR "The PyTorch plug-in needs a CUDA toolkit of the major version that PyTorch uses")
endif()
if(NOT TARGET MilaTorch)
  include(../../cmake/Torch.cmake)
endif()

add_library(mila_compute_native MODULE Exports.cpp TorchAllocator.cpp TorchEvents.cpp)
target_link_libraries(mila_compute_native PRIVATE MilaTorch)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
add_library(_cupy_blocks MODULE CupyBlocks.cpp)
target_link_libraries(_cupy_blocks PRIVATE Python::Module)
set_target_properties(_cupy_blocks PROPERTIES PREFIX "")

foreach(target mila_compute_native _cupy_blocks)
  target_link_libraries(${target} PRIVATE Mila::Compute)
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL) # PyTorch and CuPy have CUDA runtimes of their own.
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden CXX_SCAN_FOR_MODULES OFF)
  install(TARGETS ${target} DESTINATION mila_compute COMPONENT python EXCLUDE_FROM_ALL)
endforeach()
