# Each example checks its own result, so each is a test too. They run from the root of the checkout.
function(rabbet_example_test name)
  add_test(NAME ${name} COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT RABBET_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
endfunction()

foreach(name classify convolution fusion layer)
  add_executable(example_${name} ${name}.cpp)
  target_link_libraries(example_${name} PRIVATE rabbet_static)
  rabbet_example_test(example_${name} example_${name})
endforeach()

# The C++ blocks of the manual, as one program.
set(pages README.md docs/formats.md docs/guide.md docs/kernels.md docs/memory.md docs/workers.md)
list(TRANSFORM pages PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE page_paths)
add_custom_command(
  OUTPUT sections.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DPAGES=${pages}" -DOUTPUT=sections.cpp
          -P ${CMAKE_CURRENT_SOURCE_DIR}/docs/extract.cmake
  DEPENDS ${page_paths} docs/extract.cmake
  VERBATIM)
add_executable(example_docs docs/main.cpp ${CMAKE_CURRENT_BINARY_DIR}/sections.cpp)
target_include_directories(example_docs PRIVATE docs)
target_compile_options(example_docs PRIVATE -O0 -UNDEBUG)  # the blocks only call the library, and check with assert
# As its readers link it, so that a name which the shared library hides fails here.
target_link_libraries(example_docs PRIVATE $<IF:$<TARGET_EXISTS:rabbet_shared>,rabbet_shared,rabbet_static>)
rabbet_example_test(example_docs example_docs portable)
rabbet_example_test(example_docs_gpu example_docs gpu)
