# Runs COMMAND, a compiler, which must report exactly one error, with MESSAGE in it.
execute_process(COMMAND ${COMMAND} OUTPUT_VARIABLE output ERROR_VARIABLE output)
string(REPLACE ";" "," output "${output}")
string(REGEX MATCHALL "error: [^\n]*" errors "${output}")
list(LENGTH errors count)
if(NOT count EQUAL 1 OR NOT errors MATCHES "${MESSAGE}")
  message(FATAL_ERROR "Expected one error that says \"${MESSAGE}\", and got ${count}:\n${output}")
endif()
