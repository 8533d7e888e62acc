# Makes MilaTorch from an installed PyTorch, without importing it. TORCH_ROOT may name its folder.
if(NOT TORCH_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
                  OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
add_library(MilaTorch INTERFACE)
target_include_directories(MilaTorch SYSTEM INTERFACE ${TORCH_ROOT}/include)
target_link_libraries(MilaTorch INTERFACE ${TORCH_ROOT}/lib/libc10_cuda.so ${TORCH_ROOT}/lib/libc10.so)
target_link_options(MilaTorch INTERFACE LINKER:--allow-shlib-undefined)
