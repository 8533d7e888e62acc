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

add_library(mila_compute_native MODULE Exports.cpp TorchAllocator.cpp)
target_link_libraries(mila_compute_native PRIVATE Mila::Compute MilaTorch)
target_link_options(mila_compute_native PRIVATE LINKER:--exclude-libs,ALL) # PyTorch has a CUDA runtime of its own.
set_target_properties(mila_compute_native PROPERTIES CXX_VISIBILITY_PRESET hidden CXX_SCAN_FOR_MODULES OFF)
install(TARGETS mila_compute_native DESTINATION mila_compute COMPONENT python EXCLUDE_FROM_ALL)
