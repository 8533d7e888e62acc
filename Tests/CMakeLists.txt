set(INSTALL_GTEST OFF)
mila_compute_need(GTest google/googletest v1.18.0 CONFIG)
include(GoogleTest)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
file(COPY Data DESTINATION ${PROJECT_BINARY_DIR}/bin)
include_directories(.)

# Each file whose name starts with Cuda is linked twice: with the simulation, and with the real runtime.
file(GLOB hostSources CONFIGURE_DEPENDS */*Test.cpp Faults/*Faults.cpp Faults/*Stress.cpp)
list(FILTER hostSources EXCLUDE REGEX "/Torch/[^/]*$")
set(cudaSources ${hostSources})
list(FILTER hostSources EXCLUDE REGEX "/Cuda[^/]*$")
list(FILTER cudaSources INCLUDE REGEX "/Cuda[^/]*$")

# DLPack's CMake package does not give its true version, so its header is asked.
find_file(DLPACK_HEADER dlpack/dlpack.h)
if(DLPACK_HEADER)
  file(STRINGS ${DLPACK_HEADER} dlpackIsRecent REGEX kDLFloat4_e2m1fn)
endif()
if(dlpackIsRecent)
  find_package(dlpack CONFIG REQUIRED)
  set(dlpack dlpack::dlpack)
else()
  message(STATUS "MilaCompute: no DLPack of 1.1 or later; its tests are left out")
  list(FILTER cudaSources EXCLUDE REGEX DLPack)
endif()

function(mila_compute_compile_quickly target)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-Og>)
  target_precompile_headers(${target} PRIVATE Support/Basics.hpp)
endfunction()

function(mila_compute_add_tests target prefix)
  target_link_libraries(${target} PRIVATE MilaComputeTool GTest::gmock_main ${CMAKE_DL_LIBS})
  set(common TEST_PREFIX ${prefix}. NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 600)
  if(prefix MATCHES ^gpu)
    list(APPEND common RESOURCE_LOCK gpu)
  endif()
  gtest_discover_tests(${target} TEST_FILTER "*Faults.*-*.DISABLED_*" ${common} LABELS faults)
  gtest_discover_tests(${target} TEST_FILTER "-*Faults.*" ${common})
endfunction()

add_executable(tests-host ${hostSources})
mila_compute_compile_quickly(tests-host)
mila_compute_add_tests(tests-host host)

set(core ${PROJECT_SOURCE_DIR}/Src/Mila/Compute)
file(GLOB cpuSources CONFIGURE_DEPENDS ${core}/Platform/*.cpp ${core}/Pool/*.cpp ${core}/Pool/*/*.cpp ${core}/Resources/C[hp]*.cpp ${core}/Resources/Host*.cpp)
add_library(plugin-other-abi MODULE Faults/OtherAbiPlugin.cpp ${cpuSources})
set_target_properties(plugin-other-abi PROPERTIES PREFIX "" UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(plugin-other-abi PRIVATE -O0)
target_compile_definitions(plugin-other-abi PRIVATE _GLIBCXX_USE_CXX11_ABI=0 $<TARGET_PROPERTY:MilaComputeCore,COMPILE_DEFINITIONS>)
target_include_directories(plugin-other-abi PRIVATE ${PROJECT_SOURCE_DIR}/Src)
target_link_libraries(plugin-other-abi PRIVATE ${CMAKE_DL_LIBS} fmt::fmt-header-only nlohmann_json::nlohmann_json)
add_dependencies(tests-host plugin-other-abi)

if(MilaCompute_HAS_CUDA)
  file(GLOB simulation CONFIGURE_DEPENDS SimulatedCuda/*.cpp)
  add_library(SimulatedCuda OBJECT ${simulation}) # Objects come first, so nothing is taken from the real runtime.
  target_link_libraries(SimulatedCuda PUBLIC MilaComputeCore)

  set(captureSources ${cudaSources})
  list(FILTER captureSources INCLUDE REGEX "/Cuda(Capture|Graph)Faults|Stress")
  list(REMOVE_ITEM cudaSources ${captureSources})
  add_library(CudaTests OBJECT ${cudaSources} Support/ScarceMemory.cpp)
  add_library(CaptureTests OBJECT ${captureSources})
  foreach(target CudaTests CaptureTests)
    mila_compute_compile_quickly(${target})
    target_link_libraries(${target} PRIVATE MilaComputeTool GTest::gmock ${dlpack})
  endforeach()

  # For a ThreadSanitizer build, which needs only this.
  add_executable(stress-simulated EXCLUDE_FROM_ALL Faults/CudaStress.cpp Platform/ParallelTest.cpp Pool/RecordingTest.cpp Pool/ThreadsTest.cpp
                 Resources/RegionTest.cpp)
  target_link_libraries(stress-simulated PRIVATE SimulatedCuda MilaComputeTool GTest::gmock_main)

  function(mila_compute_add_cuda_tests kind)
    add_library(plugin-${kind} MODULE Faults/Plugin.cpp)
    target_link_options(plugin-${kind} PRIVATE LINKER:--exclude-libs,ALL)
    set_target_properties(plugin-${kind} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)

    add_executable(tests-${kind})
    target_link_libraries(tests-${kind} PRIVATE CudaTests CaptureTests ${ARGN})
    add_dependencies(tests-${kind} plugin-${kind})
    mila_compute_add_tests(tests-${kind} ${kind})

    # What concerns graphs runs again without the link options.
    add_executable(unguarded-${kind})
    set_target_properties(unguarded-${kind} PROPERTIES MILA_COMPUTE_UNGUARDED ON)
    target_link_libraries(unguarded-${kind} PRIVATE CaptureTests ${ARGN})
    mila_compute_add_tests(unguarded-${kind} ${kind}.unguarded)
  endfunction()

  mila_compute_add_cuda_tests(simulated SimulatedCuda)
  # Its plug-in takes the library alone, and the runtime from the program.
  target_link_options(tests-simulated PRIVATE LINKER:--export-dynamic-symbol=cuda*)
  target_include_directories(plugin-simulated PRIVATE ${PROJECT_SOURCE_DIR}/Src)
  target_link_libraries(plugin-simulated PRIVATE $<TARGET_FILE:MilaComputeCore>)
  target_link_options(plugin-simulated PRIVATE $<TARGET_PROPERTY:MilaComputeCore,INTERFACE_LINK_OPTIONS>)
  add_dependencies(plugin-simulated MilaComputeCore)
  if(MilaCompute_HAS_KERNELS)
    add_library(TestKernels OBJECT Support/Kernels.cu)
    mila_compute_add_cuda_tests(gpu TestKernels)
    target_link_libraries(plugin-gpu PRIVATE MilaComputeCore)
    file(GLOB kernels CONFIGURE_DEPENDS */*Test.cu)
    target_sources(tests-gpu PRIVATE ${kernels})
  endif()
endif()

if(MilaCompute_HAS_MODULES)
  file(GLOB importers CONFIGURE_DEPENDS Modules/*.cpp)
  if(NOT MilaCompute_HAS_CUDA)
    list(FILTER importers EXCLUDE REGEX CudaDeviceMemory)
  endif()
  foreach(source ${importers})
    cmake_path(GET source STEM module)
    add_executable(import-${module} ${source})
    target_link_libraries(import-${module} PRIVATE MilaComputeModules $<TARGET_NAME_IF_EXISTS:SimulatedCuda>)
    set_target_properties(import-${module} PROPERTIES CXX_SCAN_FOR_MODULES ON)
    add_test(NAME import.${module} COMMAND import-${module})
  endforeach()
endif()

function(mila_compute_expect_error case message)
  set(command ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -I${PROJECT_SOURCE_DIR}/Src -D${case}
              ${CMAKE_CURRENT_SOURCE_DIR}/Traits/Rejected.cpp)
  add_test(NAME rejected.${case} COMMAND ${CMAKE_COMMAND} "-DCOMMAND=${command}" "-DMESSAGE=${message}"
           -P ${CMAKE_CURRENT_SOURCE_DIR}/Traits/ExpectOneError.cmake)
endfunction()
add_library(AcceptedWithNoCase OBJECT Traits/Rejected.cpp)
target_link_libraries(AcceptedWithNoCase PRIVATE MilaComputeCore)
mila_compute_expect_error(NO_TRAITS "not a memory resource")
mila_compute_expect_error(MISSING_TRAIT "A trait is missing")
mila_compute_expect_error(CONTRADICTION "Contradictory traits")
mila_compute_expect_error(HOST_ELEMENT "The host cannot access")
mila_compute_expect_error(HOST_CONTAINER "The host cannot access")

add_test(NAME command COMMAND ${CMAKE_COMMAND} -DTOOL=$<TARGET_FILE:mila-compute> -DDATA=${CMAKE_CURRENT_SOURCE_DIR}/Data
         -P ${CMAKE_CURRENT_SOURCE_DIR}/Tool/CommandTest.cmake)

if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  add_executable(fuzz-parsers EXCLUDE_FROM_ALL Fuzz/Parsers.cpp)
  target_link_libraries(fuzz-parsers PRIVATE MilaComputeTool)
  target_link_options(fuzz-parsers PRIVATE -fsanitize=fuzzer)
endif()

include(Examples.cmake)

find_program(PYTEST pytest)
if(PYTEST)
  add_test(NAME python COMMAND ${PYTEST} -q -rs -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/Python/test_snapshot.py
           ${CMAKE_CURRENT_SOURCE_DIR}/Python/test_switching_on.py)
  set_tests_properties(python PROPERTIES ENVIRONMENT "PYTHONPATH=${PROJECT_SOURCE_DIR}/Src/Python;MILA_PROGRAMS=${PROJECT_BINARY_DIR}/bin")
else()
  message(STATUS "MilaCompute: no pytest; the Python tests are left out")
endif()

if(MILA_COMPUTE_PEERS)
  include(${PROJECT_SOURCE_DIR}/cmake/Torch.cmake)
  add_subdirectory(Torch)
  add_subdirectory(Benchmarks)
endif()
