find_package(GTest REQUIRED)
find_package(hwy CONFIG REQUIRED)

add_executable(rabbet_tests)
rabbet_sources(rabbet_tests .)
target_include_directories(rabbet_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_compile_options(rabbet_tests PRIVATE -O0)  # the tests only call the library, and compile twice as fast
set_source_files_properties(graphs/oracle.cpp graphs/range.cpp PROPERTIES COMPILE_OPTIONS -O1)  # these do compute
target_link_libraries(rabbet_tests PRIVATE rabbet_static GTest::gmock)
target_link_libraries(rabbet_tests PRIVATE hwy::hwy OpenMP::OpenMP_CXX)  # cpu/ picks instruction sets and threads
get_property(cuda_headers GLOBAL PROPERTY RABBET_CUDA_HEADER_FOLDERS)
if(cuda_headers)
  target_include_directories(rabbet_tests SYSTEM PRIVATE ${cuda_headers})
  add_subdirectory(simulator)
else()
  file(GLOB cuda_tests cuda/*.cpp)
  set_source_files_properties(${cuda_tests} PROPERTIES HEADER_FILE_ONLY ON)
endif()
foreach(half 0 1)  # most tests keep one core busy
  add_test(NAME rabbet_tests_${half} COMMAND rabbet_tests --gtest_brief=1)
  set_tests_properties(rabbet_tests_${half} PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${half}")
endforeach()

add_subdirectory(allocation)
add_subdirectory(install)
add_subdirectory(fuzz)

# Programs and libraries of their own.
file(GLOB not_tests allocation/*.cpp fuzz/*.cpp install/consumer/main.cpp simulator/*.cpp)
set_source_files_properties(${not_tests} PROPERTIES HEADER_FILE_ONLY ON)
