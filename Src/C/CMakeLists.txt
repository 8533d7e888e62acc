# The tests and the Python package link the objects too. A project that adds the library builds these only if it links them.
add_library(MilaComputeCObjects OBJECT EXCLUDE_FROM_ALL Interface.cpp)
target_link_libraries(MilaComputeCObjects PRIVATE MilaComputeCore)
target_include_directories(MilaComputeCObjects PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(MilaComputeCObjects PRIVATE MILA_COMPUTE_VERSION="${PROJECT_VERSION}"
                           PUBLIC MILA_COMPUTE_HAS_CUDA=$<BOOL:${MilaCompute_HAS_CUDA}>)
set_target_properties(MilaComputeCObjects PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_SCAN_FOR_MODULES OFF
                      CXX_VISIBILITY_PRESET hidden)

add_library(MilaComputeC SHARED $<TARGET_OBJECTS:MilaComputeCObjects>)
add_library(Mila::ComputeC ALIAS MilaComputeC)
target_link_libraries(MilaComputeC PRIVATE $<BUILD_INTERFACE:MilaComputeCore>)
if(NOT WIN32)
  target_link_options(MilaComputeC PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endif()
target_include_directories(MilaComputeC INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(MilaComputeC PROPERTIES OUTPUT_NAME mila-compute-c EXPORT_NAME ComputeC VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
                      EXCLUDE_FROM_ALL $<NOT:$<BOOL:${MILA_COMPUTE_INSTALL}>>)
