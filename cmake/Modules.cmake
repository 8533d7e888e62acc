# Adds the modules to a target, where they can be built. The installed package uses this too.

function(mila_compute_can_build_modules result)
  set(why "")
  if(NOT CMAKE_GENERATOR MATCHES "Ninja|Visual Studio")
    set(why "the generator is not Ninja or Visual Studio")
  elseif(NOT (CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 14)
         AND NOT (CMAKE_CXX_COMPILER_ID STREQUAL MSVC AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 19.40)
         AND NOT (CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 19
                  AND CMAKE_CXX_COMPILER_CLANG_SCAN_DEPS))
    set(why "the compiler is not GCC 14, MSVC 19.40, Clang 19 with clang-scan-deps, or later")
  elseif(DEFINED MILA_COMPUTE_MODULES AND NOT MILA_COMPUTE_MODULES)
    set(why "MILA_COMPUTE_MODULES is off")
  endif()
  if(why)
    message(STATUS "MilaCompute: building from the headers, without modules, because ${why}")
    set(${result} OFF CACHE INTERNAL "")
  else()
    set(${result} ON CACHE INTERNAL "")
  endif()
endfunction()

# Makes a static library of the modules in a folder. They are compiled in the consumer's own build,
# because a module can be imported only with the compiler and the dialect that made it.
function(mila_compute_add_modules target folder)
  file(GLOB modules CONFIGURE_DEPENDS ${folder}/*.ixx)
  add_library(${target} STATIC)
  target_sources(${target} PUBLIC FILE_SET CXX_MODULES BASE_DIRS ${folder} FILES ${modules})
  target_link_libraries(${target} PUBLIC ${ARGN})
  target_compile_features(${target} PUBLIC cxx_std_20)
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC gives each importer a strong copy of the statics of inline functions.
    target_link_options(${target} INTERFACE LINKER:--allow-multiple-definition)
  endif()
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
endfunction()
