set(CLI11_BUILD_DOCS OFF)
mila_compute_need(CLI11 CLIUtils/CLI11 v2.7.2 2.1 CONFIG)

# Apart from main, so that tests and benchmarks can link it.
add_library(MilaComputeTool STATIC DryRun.cpp Input.cpp Listing.cpp NativeTrace.cpp Replay.cpp Report.cpp RmmLog.cpp Summary.cpp Trace.cpp)
set_target_properties(MilaComputeTool PROPERTIES CXX_SCAN_FOR_MODULES OFF ${compileTogether})
target_include_directories(MilaComputeTool PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_link_libraries(MilaComputeTool PUBLIC MilaComputeCore fmt::fmt-header-only nlohmann_json::nlohmann_json)
target_compile_definitions(MilaComputeTool PUBLIC MILA_COMPUTE_HAS_CUDA=$<BOOL:${MilaCompute_HAS_CUDA}>
                           MILA_COMPUTE_HAS_KERNELS=$<BOOL:${MilaCompute_HAS_KERNELS}>)

add_executable(mila-compute Demo.cpp DemoEngine.cpp Main.cpp $<$<BOOL:${MilaCompute_HAS_KERNELS}>:NetworkOnGpu.cu>)
target_link_libraries(mila-compute PRIVATE MilaComputeTool Mila::Compute CLI11::CLI11)
# It only reads arguments.
set_source_files_properties(Main.cpp PROPERTIES COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU,Clang>:-O0>)
target_compile_definitions(mila-compute PRIVATE MILA_COMPUTE_VERSION="${PROJECT_VERSION}")
set_target_properties(mila-compute PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin CXX_SCAN_FOR_MODULES OFF ${compileTogether})
