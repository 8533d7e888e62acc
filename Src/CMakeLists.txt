if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT (WIN32 AND CMAKE_SYSTEM_PROCESSOR STREQUAL AMD64))
  message(FATAL_ERROR "MilaCompute is for Linux, and for Windows on x86-64, not ${CMAKE_SYSTEM_NAME} on ${CMAKE_SYSTEM_PROCESSOR}")
endif()

set(root ${CMAKE_CURRENT_SOURCE_DIR}/Mila/Compute)
file(GLOB sources CONFIGURE_DEPENDS ${root}/*/*.cpp ${root}/Pool/*/*.cpp ${root}/Platform/${CMAKE_SYSTEM_NAME}/*.cpp)
if(MilaCompute_HAS_CUDA)
  list(FILTER sources EXCLUDE REGEX "/WithoutCuda.cpp$")
else()
  list(FILTER sources EXCLUDE REGEX "/Cuda/[^/]*$|/Cuda[^/]*$|/Sharing/")
  list(APPEND sources ${root}/Cuda/DeviceChoice.cpp ${root}/Cuda/DeviceText.cpp ${root}/Cuda/WithoutCuda.cpp)
endif()

if(WIN32)
  list(FILTER sources EXCLUDE REGEX /GraphGuard.cpp$) # It needs an option that Microsoft's linker lacks.
endif()

# Files that are compiled together share one copy of fmt, which shortens the build.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(compileTogether UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 48)
endif()

# Always static: every shared object that links it finds the same pools at run time.
add_library(MilaComputeCore STATIC ${sources})
set_target_properties(MilaComputeCore PROPERTIES OUTPUT_NAME mila-compute EXPORT_NAME Core POSITION_INDEPENDENT_CODE ON
                      CXX_SCAN_FOR_MODULES OFF CXX_VISIBILITY_PRESET hidden ${compileTogether})
file(GLOB withMacros ${root}/Platform/Windows/*.cpp) # Those of windows.h.
set_source_files_properties(${withMacros} PROPERTIES COMPILE_DEFINITIONS "_WIN32_WINNT=0x0A00;NTDDI_VERSION=0x0A000002")
set_source_files_properties(${root}/Cuda/GraphGuard.cpp ${root}/Resources/Checking.cpp ${withMacros} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_features(MilaComputeCore PUBLIC cxx_std_20)
math(EXPR release "${PROJECT_VERSION_MAJOR} * 10000 + ${PROJECT_VERSION_MINOR} * 100 + ${PROJECT_VERSION_PATCH}")
target_compile_definitions(MilaComputeCore PRIVATE MILA_COMPUTE_RELEASE="${release}")
target_include_directories(MilaComputeCore PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(MilaComputeCore PUBLIC Threads::Threads ${CMAKE_DL_LIBS}
                      PRIVATE $<BUILD_INTERFACE:fmt::fmt-header-only> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
if(MSVC)
  target_compile_options(MilaComputeCore PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:/utf-8;/bigobj;/permissive-;/Zc:preprocessor>")
  target_compile_definitions(MilaComputeCore PUBLIC NOMINMAX)
elseif(WIN32)
  target_compile_options(MilaComputeCore PUBLIC $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wa,-mbig-obj>)
else()
  target_compile_options(MilaComputeCore PRIVATE -fno-semantic-interposition)
  # The pools hold pointers to the code of the object that made them, so none may be unloaded.
  target_link_options(MilaComputeCore INTERFACE "$<HOST_LINK:LINKER:-znodelete>")
endif()

if(MilaCompute_HAS_CUDA)
  target_include_directories(MilaComputeCore SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()
if(MilaCompute_HAS_CUDA AND NOT WIN32)
  # Cuda/GraphGuard.cpp says what these are for. A target with the property MILA_COMPUTE_UNGUARDED goes without.
  set(withStream cudaStreamEndCapture cudaGraphInstantiateWithParams cuStreamEndCapture cuGraphInstantiateWithParams)
  list(TRANSFORM withStream APPEND _ptsz OUTPUT_VARIABLE wraps)
  list(APPEND wraps ${withStream}
       cudaGraphCreate cudaGraphClone cudaGraphInstantiate cudaGraphInstantiateWithFlags cudaGraphExecUpdate
       cudaGraphDestroy cudaGraphExecDestroy
       cuGraphCreate cuGraphClone cuGraphInstantiateWithFlags cuGraphExecUpdate_v2 cuGraphDestroy cuGraphExecDestroy)
  list(TRANSFORM wraps PREPEND --wrap=)
  list(APPEND wraps --undefined=__wrap_cudaGraphDestroy)
  set(guardOptions ${wraps} PARENT_SCOPE)
  list(TRANSFORM wraps REPLACE ".+" "$<$<NOT:$<BOOL:$<TARGET_PROPERTY:MILA_COMPUTE_UNGUARDED>>>:$<HOST_LINK:LINKER:\\0>>")
  target_link_options(MilaComputeCore INTERFACE ${wraps})
endif()

include(${PROJECT_SOURCE_DIR}/cmake/Target.cmake)
mila_compute_add_target(MilaComputeCore ${CMAKE_CURRENT_SOURCE_DIR}/Modules)

add_subdirectory(C)
if(MILA_COMPUTE_TOOL OR MILA_COMPUTE_TESTS)
  add_subdirectory(Tool)
endif()
