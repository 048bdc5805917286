cmake_minimum_required(VERSION 3.25)
project(rabbet VERSION 0.1.0 LANGUAGES CXX)

option(RABBET_CUDA "Build the CUDA back end, if the CUDA and cuDNN headers are found" ON)
option(RABBET_ONEDNN "Build the oneDNN provider, if the library is found" ON)
option(RABBET_PROGRAMS "Build the command, the examples and the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(RABBET_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(RABBET_INSTALL "Let `cmake --install` copy the library, its headers and the command" ${PROJECT_IS_TOP_LEVEL})

include(cmake/settings.cmake)

add_subdirectory(src)
if(RABBET_PROGRAMS)
  add_subdirectory(cli)
  add_subdirectory(bench)
endif()
include(cmake/install.cmake)
if(RABBET_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(RABBET_PROGRAMS)
  add_subdirectory(examples)  # after enable_testing, since each is a test too
endif()
