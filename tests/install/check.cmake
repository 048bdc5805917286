# Installs the build into a temporary folder, and builds and runs a project against it.
# Needs SOURCE_DIR, BUILD_DIR, ARCHIVE, NM, CXX, CXX_FLAGS, GENERATOR and PROGRAMS.
execute_process(COMMAND mktemp -d OUTPUT_VARIABLE scratch OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

function(fail message)
  file(REMOVE_RECURSE ${scratch})
  message(FATAL_ERROR "${message}")
endfunction()

# Leaves what the command printed in `output`.
function(run)
  execute_process(COMMAND ${ARGN} RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE errors)
  if(NOT status EQUAL 0)
    fail("${ARGN}\n${output}${errors}")
  endif()
  set(output "${output}" PARENT_SCOPE)
endfunction()

# A package must survive being moved.
run(${CMAKE_COMMAND} --install ${BUILD_DIR} --prefix ${scratch}/staged)
file(RENAME ${scratch}/staged ${scratch}/prefix)
file(COPY ${CMAKE_CURRENT_LIST_DIR}/consumer DESTINATION ${scratch})
set(configure ${CMAKE_COMMAND} -S ${scratch}/consumer -G ${GENERATOR} -DCMAKE_CXX_COMPILER=${CXX}
  "-DCMAKE_CXX_FLAGS=${CXX_FLAGS}")
run(${configure} -B ${scratch}/installed -DCMAKE_PREFIX_PATH=${scratch}/prefix)
run(${CMAKE_COMMAND} --build ${scratch}/installed)
set(ENV{RABBET_CACHE_DIR} ${scratch}/cache)
run(${scratch}/installed/consumer ${SOURCE_DIR}/examples/classifier/images/star.png)
if(NOT output STREQUAL "94 154 106 186 285 186 106 154 94 \nu8 4\ncaught\n")
  fail("The project printed:\n${output}")
endif()
if(PROGRAMS)
  run(${scratch}/prefix/bin/rabbet devices)
endif()

# It is only configured, because building it would compile the whole library again.
run(${configure} -B ${scratch}/nested -DRABBET_SOURCE=${SOURCE_DIR})

file(GLOB_RECURSE library ${scratch}/prefix/librabbet.so)
run(${NM} --dynamic --defined-only --just-symbols ${library})
string(REGEX MATCHALL "[^\n]+" exported "${output}")
foreach(symbol IN LISTS exported)
  if(NOT symbol MATCHES "^_Z(T[ISV])?N[VKRO]*6rabbet" OR symbol MATCHES "^_Z(T[ISV])?N[VKRO]*6rabbet6detail")
    list(APPEND leaked ${symbol})
  endif()
endforeach()
list(FILTER leaked EXCLUDE REGEX "check_argument_count|^rabbet_")
run(${NM} --defined-only ${ARCHIVE})
string(REGEX MATCHALL " T _ZN[VKRO]*6rabbet[^\n]+" hidden "${output}")
list(TRANSFORM hidden REPLACE "^ T " "")
list(FILTER hidden EXCLUDE REGEX "^_ZN[VKRO]*6rabbet6detail")
list(REMOVE_ITEM hidden ${exported})
if(leaked OR hidden)
  fail("Exported but not public: ${leaked}\nPublic but not exported: ${hidden}")
endif()

file(REMOVE_RECURSE ${scratch})
