# Installed builds of PyTorch, which are read and never imported.

# Sets `result` to the folder of the user's PyTorch, or to nothing. An isolated build hides the user's packages: pip
# does so through variables, which -E ignores, and other installers use a Python of their own.
function(mila_compute_find_torch result)
  set(script "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
  foreach(python "${Python_EXECUTABLE}" "${Python_EXECUTABLE};-E" "$ENV{VIRTUAL_ENV}/bin/python;-E" "$ENV{CONDA_PREFIX}/bin/python;-E")
    if(NOT folder AND NOT python MATCHES "^/bin/python;")
      execute_process(COMMAND ${python} -c "${script}" OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    endif()
  endforeach()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

# Sets `result` to the version and commit of the PyTorch in `folder`, or to nothing if that has no CUDA or is too old.
function(mila_compute_torch_build result folder)
  if(NOT EXISTS ${folder}/version.py)
    message(FATAL_ERROR "${folder} is not the folder of an installed PyTorch: it has no version.py")
  endif()
  file(READ ${folder}/version.py text)
  string(REGEX MATCH "__version__ = '([^']*)'" version "${text}")
  set(version ${CMAKE_MATCH_1})
  string(REGEX MATCH "git_version = '([^']*)'" commit "${text}")
  string(SUBSTRING "${CMAKE_MATCH_1}" 0 12 commit)
  if(version VERSION_LESS 2.11 OR NOT EXISTS ${folder}/lib/libc10_cuda.so)
    message(WARNING "PyTorch ${version} gets no plug-in, which needs 2.11 or later, with CUDA")
    set(${result} "" PARENT_SCOPE)
  else()
    set(${result} ${version}-${commit} PARENT_SCOPE)
  endif()
endfunction()

# Makes a target for the headers and the base libraries of the PyTorch in `folder`.
function(mila_compute_add_torch target folder)
  add_library(${target} INTERFACE)
  target_include_directories(${target} SYSTEM INTERFACE ${folder}/include)
  target_link_libraries(${target} INTERFACE ${folder}/lib/libc10_cuda.so ${folder}/lib/libc10.so)
  target_link_options(${target} INTERFACE LINKER:--allow-shlib-undefined)
endfunction()
