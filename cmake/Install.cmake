include(CMakePackageConfigHelpers)
set(packageFolder ${CMAKE_INSTALL_LIBDIR}/cmake/MilaCompute)

install(TARGETS MilaComputeCore MilaComputeC EXPORT MilaComputeTargets)
install(EXPORT MilaComputeTargets NAMESPACE Mila:: DESTINATION ${packageFolder})
install(DIRECTORY Src/Mila TYPE INCLUDE FILES_MATCHING PATTERN *.hpp PATTERN *.inc)
install(FILES Src/C/mila_compute.h TYPE INCLUDE)
install(DIRECTORY Src/Modules DESTINATION ${packageFolder})
install(FILES LICENSE README.md TYPE DOC)
if(MILA_COMPUTE_TOOL)
  install(TARGETS mila-compute)
endif()

configure_file(cmake/MilaComputeConfig.cmake.in package/MilaComputeConfig.cmake @ONLY)
write_basic_package_version_file(package/MilaComputeConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/MilaComputeConfig.cmake ${PROJECT_BINARY_DIR}/package/MilaComputeConfigVersion.cmake
              cmake/Modules.cmake cmake/Target.cmake DESTINATION ${packageFolder})

# The link line of Mila::Compute, for other build systems. It finds the rest from its own place, so it can be moved.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR} OUTPUT_VARIABLE includeFromLib)
if(MilaCompute_HAS_CUDA)
  list(JOIN guardOptions "," guard)
  set(cudaLibs "-Wl,${guard} -L\${cudalibdir} -lcudart_static -lrt")
endif()
if(NOT WIN32)
  configure_file(cmake/mila-compute.pc.in package/mila-compute.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/package/mila-compute.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  include(CPack)
endif()
