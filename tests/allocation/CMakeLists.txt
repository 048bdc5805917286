# A program of its own, because it replaces operator new.
add_executable(rabbet_allocation_tests allocation_test.cpp failing_new.cpp ../support/main.cpp)
target_include_directories(rabbet_allocation_tests PRIVATE .. ${PROJECT_SOURCE_DIR}/src)
target_compile_options(rabbet_allocation_tests PRIVATE -O0)
target_link_libraries(rabbet_allocation_tests PRIVATE rabbet_static GTest::gmock)

add_test(NAME allocation COMMAND rabbet_allocation_tests --gtest_brief=1)
set_tests_properties(allocation PROPERTIES TIMEOUT 300 ENVIRONMENT OMP_WAIT_POLICY=passive)
if(TARGET simulator)
  add_simulated_test(simulated_allocation rabbet_allocation_tests --gtest_brief=1 --gtest_filter=Cuda*)
  set_tests_properties(simulated_allocation PROPERTIES TIMEOUT 300)
endif()
