# Mistakes that must fail to compile, each with one error.
function(mila_compute_expect_error case message)
  if(MSVC OR CMAKE_CROSSCOMPILING)
    return() # MSVC's messages have another form, and no platform changes the others.
  endif()
  set(command ${CMAKE_CXX_COMPILER} -std=c++20 ${ARGN} -fsyntax-only -I${PROJECT_SOURCE_DIR}/Src -D${case}
              ${CMAKE_CURRENT_SOURCE_DIR}/Traits/Rejected.cpp)
  add_test(NAME rejected.${case} COMMAND ${CMAKE_COMMAND} "-DCOMMAND=${command}" "-DMESSAGE=${message}"
           -P ${CMAKE_CURRENT_SOURCE_DIR}/Traits/ExpectOneError.cmake)
endfunction()
add_library(AcceptedWithNoCase OBJECT Traits/Rejected.cpp)
target_link_libraries(AcceptedWithNoCase PRIVATE MilaComputeCore)
mila_compute_expect_error(NO_TRAITS "not a memory resource")
mila_compute_expect_error(MISSING_TRAIT "A trait is missing")
mila_compute_expect_error(CONTRADICTION "Contradictory traits")
mila_compute_expect_error(HOST_ELEMENT "The host cannot access")
mila_compute_expect_error(HOST_CONTAINER "The host cannot access")
mila_compute_expect_error(FORGOTTEN_RANK "not the tensor's rank")
mila_compute_expect_error(SHAPE_OF_OTHER_RANK "not the tensor's rank")
mila_compute_expect_error(NO_CONVERSION "converts only between")
mila_compute_expect_error(OLD_STANDARD "needs C..20 or later" -std=c++17)
mila_compute_expect_error(CONST_TARGET "The destination is const")
