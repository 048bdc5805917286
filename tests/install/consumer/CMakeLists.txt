# A project outside Rabbet. It uses the installed package or, given RABBET_SOURCE, a checkout.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(RABBET_SOURCE)
  add_subdirectory(${RABBET_SOURCE} rabbet EXCLUDE_FROM_ALL)
else()
  find_package(rabbet 0.1 REQUIRED)
endif()

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE rabbet::rabbet)
