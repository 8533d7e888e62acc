# The plug-in for each PyTorch among the peers, and its tests: PyTorch's own base libraries, on the simulation.
file(GLOB MILA_COMPUTE_TORCH ${MILA_COMPUTE_PEERS}/torch ${MILA_COMPUTE_PEERS}/newest/torch)
set(MILA_COMPUTE_TORCH "${MILA_COMPUTE_TORCH}" CACHE STRING "" FORCE)
add_subdirectory(${PROJECT_SOURCE_DIR}/Src/Python Python)

add_custom_target(torch-tests DEPENDS _core)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(folder IN LISTS MILA_COMPUTE_TORCH)
  mila_compute_torch_build(build ${folder})
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" release ${build})
  set(target tests-torch-${release})
  add_executable(${target} ${sources})
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON)
  endif()
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-Og>)
  target_link_libraries(${target} PRIVATE allocators-${build} SimulatedCuda GTest::gmock_main)
  # Those libraries need a runtime to load, but call the simulation's functions in its place.
  target_link_options(${target} PRIVATE LINKER:--export-dynamic-symbol=cuda*)
  gtest_discover_tests(${target} TEST_PREFIX torch-${release}. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                       PROPERTIES TIMEOUT 600 LABELS torch)
  add_dependencies(torch-tests ${target} _torch-${build})
endforeach()
