# The plug-in for each PyTorch among the peers, and its tests: PyTorch's own base libraries, on the simulation.
file(GLOB MILA_COMPUTE_TORCH ${MILA_COMPUTE_PEERS}/torch ${MILA_COMPUTE_PEERS}/newest/torch)
set(MILA_COMPUTE_TORCH "${MILA_COMPUTE_TORCH}" CACHE STRING "" FORCE)
add_subdirectory(${PROJECT_SOURCE_DIR}/Src/Python Python)

# The package itself, on the simulation.
find_package(Python REQUIRED COMPONENTS Interpreter)
add_library(core-simulated MODULE)
target_link_libraries(core-simulated PRIVATE core-objects MilaComputeCObjects SimulatedCuda)
set_target_properties(core-simulated PROPERTIES PREFIX "")
add_test(NAME python.simulated COMMAND ${Python_EXECUTABLE} -m pytest -q -p no:cacheprovider ${PROJECT_SOURCE_DIR}/Tests/Python/test_simulated.py)
set_tests_properties(python.simulated PROPERTIES LABELS torch
                     ENVIRONMENT "PYTHONPATH=${PROJECT_SOURCE_DIR}/Src/Python:${MILA_COMPUTE_PEERS};MILA_SIMULATED_CORE=$<TARGET_FILE:core-simulated>")

add_custom_target(torch-tests DEPENDS _core core-simulated)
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
  target_link_libraries(${target} PRIVATE allocators-${build} SimulatedCuda TestSystem)
  # Those libraries need a runtime to load, but call the simulation's functions in its place.
  target_link_options(${target} PRIVATE LINKER:--export-dynamic-symbol=cuda*)
  gtest_discover_tests(${target} TEST_PREFIX torch-${release}. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                       PROPERTIES TIMEOUT 600 LABELS torch)
  add_dependencies(torch-tests ${target} _torch-${build})
endforeach()
