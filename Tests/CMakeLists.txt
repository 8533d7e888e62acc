set(INSTALL_GTEST OFF)
set(gtest_force_shared_crt ON CACHE BOOL "")
mila_compute_need(GTest google/googletest v1.18.0 CONFIG)
include(GoogleTest)

set(programs ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY $<1:${programs}>) # The expression keeps Visual Studio from adding a folder.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY $<1:${programs}>)
file(COPY Data DESTINATION ${programs})
include_directories(.)
if(NOT CUDAToolkit_NVCC_EXECUTABLE AND EXISTS ${CUDAToolkit_TARGET_DIR}/include/cccl)
  include_directories(SYSTEM ${CUDAToolkit_TARGET_DIR}/include/cccl) # CMake learns of this folder only from nvcc.
endif()

set(MILA_COMPUTE_LEAVE_OUT "" CACHE STRING "A pattern for the paths of tests and examples that are not built")
function(mila_compute_find_sources result)
  file(GLOB found CONFIGURE_DEPENDS ${ARGN})
  if(MILA_COMPUTE_LEAVE_OUT)
    list(FILTER found EXCLUDE REGEX "/(${MILA_COMPUTE_LEAVE_OUT})[^/]*$")
  endif()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# Each file whose name starts with Cuda is linked twice: with the simulation, and with the real runtime.
mila_compute_find_sources(hostSources */*Test.cpp Faults/*Faults.cpp Faults/*Stress.cpp Faults/${CMAKE_SYSTEM_NAME}/*Faults.cpp)
list(FILTER hostSources EXCLUDE REGEX "/Torch/[^/]*$")
set(cudaSources ${hostSources})
list(FILTER hostSources EXCLUDE REGEX "/Cuda[^/]*$")
list(FILTER cudaSources INCLUDE REGEX "/Cuda[^/]*$")

if(WIN32)
  list(FILTER cudaSources EXCLUDE REGEX GraphGuard)
endif()
if(MINGW)
  list(FILTER cudaSources EXCLUDE REGEX Cccl) # CCCL does not compile with it.
endif()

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

# Most of a test's time to compile goes to headers and templates, which files that are compiled together share.
# So each file keeps its names in a namespace of its own.
function(mila_compute_compile_quickly target)
  target_compile_options(${target} PRIVATE $<$<AND:$<CONFIG:Release>,$<COMPILE_LANG_AND_ID:CXX,GNU,Clang>>:-Og>)
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)
  endif()
endfunction()

add_library(TestSystem STATIC Support/${CMAKE_SYSTEM_NAME}/System.cpp)
target_link_libraries(TestSystem PUBLIC MilaComputeTool GTest::gmock_main ${CMAKE_DL_LIBS})
mila_compute_compile_quickly(TestSystem)

function(mila_compute_add_tests target prefix)
  target_link_libraries(${target} PRIVATE TestSystem)
  if(CMAKE_CROSSCOMPILING) # An emulator takes longer to start than most tests do to run.
    add_test(NAME ${prefix} COMMAND ${target} --gtest_brief=1)
    return()
  endif()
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

if(NOT WIN32 AND NOT CMAKE_CROSSCOMPILING)
  set(core ${PROJECT_SOURCE_DIR}/Src/Mila/Compute)
  file(GLOB cpuSources CONFIGURE_DEPENDS ${core}/Platform/*.cpp ${core}/Platform/Linux/*.cpp ${core}/Pool/*.cpp ${core}/Pool/*/*.cpp ${core}/Resources/C[hp]*.cpp ${core}/Resources/[HI]*.cpp)
  add_library(plugin-other-abi MODULE Faults/Linux/OtherAbiPlugin.cpp ${cpuSources})
  set_target_properties(plugin-other-abi PROPERTIES PREFIX "" UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  set_source_files_properties(Faults/Linux/OtherAbiPlugin.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON) # Lint reads it alone.
  target_compile_options(plugin-other-abi PRIVATE -O0)
  target_compile_definitions(plugin-other-abi PRIVATE _GLIBCXX_USE_CXX11_ABI=0 $<TARGET_PROPERTY:MilaComputeCore,COMPILE_DEFINITIONS>)
  target_include_directories(plugin-other-abi PRIVATE ${PROJECT_SOURCE_DIR}/Src)
  target_link_libraries(plugin-other-abi PRIVATE ${CMAKE_DL_LIBS} fmt::fmt-header-only nlohmann_json::nlohmann_json)
  add_dependencies(tests-host plugin-other-abi)
endif()

if(MilaCompute_HAS_CUDA)
  include(Cuda.cmake)
endif()
if(LINUX AND NOT CMAKE_CROSSCOMPILING AND NOT CMAKE_CXX_FLAGS MATCHES sanitize) # A sanitizer must be loaded first.
  add_library(large-pages MODULE Support/Linux/LargePages.cpp)
  target_link_libraries(large-pages PRIVATE ${CMAKE_DL_LIBS})
  add_test(NAME host.large-pages COMMAND tests-host --gtest_brief=1 --gtest_filter=*Cpu*:*Host*:*Pages*:*Sleep*:*Growing*:Cold*)
  set_tests_properties(host.large-pages PROPERTIES ENVIRONMENT LD_PRELOAD=$<TARGET_FILE:large-pages>)
endif()
if(MilaCompute_HAS_MODULES)
  include(Importers.cmake)
endif()
include(Rejected.cmake)
include(Examples.cmake)

add_test(NAME command COMMAND ${CMAKE_COMMAND} -DEMULATOR=${CMAKE_CROSSCOMPILING_EMULATOR} -DTOOL=$<TARGET_FILE:mila-compute> -DDATA=${CMAKE_CURRENT_SOURCE_DIR}/Data
         -P ${CMAKE_CURRENT_SOURCE_DIR}/Tool/CommandTest.cmake)

if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND NOT WIN32)
  add_executable(fuzz-parsers EXCLUDE_FROM_ALL Fuzz/Parsers.cpp)
  target_link_libraries(fuzz-parsers PRIVATE MilaComputeTool)
  target_link_options(fuzz-parsers PRIVATE -fsanitize=fuzzer)
endif()

find_program(PYTEST pytest)
if(PYTEST AND NOT CMAKE_CROSSCOMPILING)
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
