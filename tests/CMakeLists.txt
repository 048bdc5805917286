find_package(GTest REQUIRED)
find_package(hwy CONFIG REQUIRED)

add_executable(rabbet_tests)
rabbet_sources(rabbet_tests .)
target_include_directories(rabbet_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_compile_options(rabbet_tests PRIVATE -O0)  # the tests only call the library, and compile twice as fast
target_link_libraries(rabbet_tests PRIVATE rabbet_static GTest::gmock)
target_link_libraries(rabbet_tests PRIVATE hwy::hwy OpenMP::OpenMP_CXX)  # cpu/ picks instruction sets and threads
add_test(NAME rabbet_tests COMMAND rabbet_tests --gtest_brief=1)
