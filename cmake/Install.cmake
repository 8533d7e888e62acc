include(CMakePackageConfigHelpers)
set(packageFolder ${CMAKE_INSTALL_LIBDIR}/cmake/MilaCompute)

install(TARGETS MilaComputeCore EXPORT MilaComputeTargets)
install(EXPORT MilaComputeTargets NAMESPACE Mila:: DESTINATION ${packageFolder})
install(DIRECTORY Src/Mila TYPE INCLUDE FILES_MATCHING PATTERN *.hpp PATTERN *.inc)
install(DIRECTORY Src/Modules DESTINATION ${packageFolder})
install(FILES LICENSE README.md TYPE DOC)
if(MILA_COMPUTE_TOOL)
  install(TARGETS mila-compute)
endif()

configure_file(cmake/MilaComputeConfig.cmake.in package/MilaComputeConfig.cmake @ONLY)
write_basic_package_version_file(package/MilaComputeConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/MilaComputeConfig.cmake ${PROJECT_BINARY_DIR}/package/MilaComputeConfigVersion.cmake
              cmake/Modules.cmake cmake/Target.cmake DESTINATION ${packageFolder})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  include(CPack)
endif()
