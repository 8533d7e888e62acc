# MILA_COMPUTE_PEERS is a folder into which pip has put the wheels of peers.txt.
set(peers ${MILA_COMPUTE_PEERS})
set(TORCH_ROOT ${peers}/torch)
mila_compute_add_torch(MilaTorch ${TORCH_ROOT})

add_library(MilaRmm INTERFACE)
target_include_directories(MilaRmm INTERFACE ${peers}/librmm/include/rapids) # Before the toolkit's older CCCL.
target_include_directories(MilaRmm SYSTEM INTERFACE ${peers}/librmm/include ${peers}/rapids_logger/include)
target_link_libraries(MilaRmm INTERFACE ${peers}/librmm/lib64/librmm.so ${peers}/rapids_logger/lib64/librapids_logger.so)

add_library(MilaCublas INTERFACE)
target_include_directories(MilaCublas SYSTEM INTERFACE ${peers}/nvidia/cu13/include)
target_link_libraries(MilaCublas INTERFACE ${peers}/nvidia/cu13/lib/libcublas.so.13)

function(mila_compute_add_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" LINK)
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE ${arg_LINK} MilaComputeTool ${CMAKE_DL_LIBS})
endfunction()

set_source_files_properties(BusyKernel.cu Rmm.cu Toolkit.cu PROPERTIES
                            COMPILE_OPTIONS "--pre-include=${CMAKE_CURRENT_SOURCE_DIR}/FmtForNvcc.hpp")
add_library(BusyKernel OBJECT BusyKernel.cu)
target_link_libraries(BusyKernel PRIVATE fmt::fmt-header-only)

mila_compute_add_program(bench-cpu Cpu.cpp LINK Mila::ComputeC)
mila_compute_add_program(bench-mila Mila.cpp LINK BusyKernel)
mila_compute_add_program(bench-module Module.cpp LINK MilaComputeModules)
set_target_properties(bench-module PROPERTIES CXX_SCAN_FOR_MODULES ON)
foreach(source Checkpoints Owners Sharing)
  string(TOLOWER bench-${source} name)
  mila_compute_add_program(${name} ${source}.cpp)
  mila_compute_add_program(${name}-module ${source}.cpp LINK MilaComputeModules)
  target_compile_definitions(${name}-module PRIVATE THROUGH_MODULE)
  set_target_properties(${name}-module PROPERTIES CXX_SCAN_FOR_MODULES ON)
endforeach()
mila_compute_add_program(bench-c C.cpp LINK Mila::ComputeC)
mila_compute_add_program(bench-toolkit Toolkit.cu LINK BusyKernel)
mila_compute_add_program(bench-transfers Transfers.cpp ../Support/Kernels.cu)
mila_compute_add_program(bench-regions Regions.cpp ../Support/Kernels.cu)
mila_compute_add_program(bench-engine Engine.cpp ../Support/Kernels.cu)
mila_compute_add_program(bench-rmm Rmm.cu LINK BusyKernel MilaRmm)
mila_compute_add_program(bench-torch Torch.cpp LINK BusyKernel MilaTorch ${TORCH_ROOT}/lib/libtorch_cpu.so)
mila_compute_add_program(bench-adaptors Adaptors.cpp LINK MilaRmm MilaCublas)
mila_compute_add_program(bench-runtime Runtime.cpp)
mila_compute_add_program(bench-tensors Tensors.cpp LINK MilaTorch ${TORCH_ROOT}/lib/libtorch_cpu.so ${dlpack})

# The tests and examples that need a peer.
mila_compute_add_program(tests-rmm ../Tool/RealRmmLog.cpp ../Interop/RealRmm.cpp LINK MilaRmm TestSystem)
set(examples ${PROJECT_SOURCE_DIR}/Docs/Examples/Peers)
mila_compute_add_program(example-Rmm ${examples}/Rmm.cpp LINK MilaRmm)
mila_compute_add_program(example-Cublas ${examples}/Cublas.cpp LINK MilaCublas)

add_library(dlpack-bridge MODULE ../Python/DLPackBridge.cpp)
target_link_libraries(dlpack-bridge PRIVATE MilaComputeCore ${dlpack})
target_link_options(dlpack-bridge PRIVATE LINKER:--exclude-libs,ALL)
