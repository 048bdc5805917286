# Compiler settings, and the helpers that every folder's CMakeLists.txt uses.
if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Relative paths let checkouts in different folders share their results.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${CCACHE})
endif()

add_compile_options(
  -Wall -Wextra -Wshadow -Wno-missing-field-initializers -Wno-sign-compare
  -fwrapv  # integer tensors wrap around
  -fno-math-errno -fno-semantic-interposition)

add_compile_options($<$<CONFIG:>:-O2>)  # inside a project that names no build type

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

# Most of a file's time goes into the standard library's templates, which the files of a folder can share.
function(join_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  foreach(file IN LISTS ARGN)
    file(STRINGS ${file} macros REGEX "^#define")
    if(NOT macros)  # they would reach the files that follow
      cmake_path(GET file PARENT_PATH folder)
      cmake_path(GET folder FILENAME group)
      set_property(SOURCE ${file} PROPERTY UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()

# Adds the .cpp files under the given folders to a target.
function(rabbet_sources target)
  foreach(folder IN LISTS ARGN)
    file(GLOB_RECURSE files CONFIGURE_DEPENDS ${folder}/*.cpp)
    target_sources(${target} PRIVATE ${files})
    if(RABBET_UNITY)
      join_by_folder(${target} ${files})
    endif()
  endforeach()
endfunction()

# An object library that is one part of librabbet. Parts keep their dependencies' flags to themselves.
function(rabbet_part name)
  add_library(${name} OBJECT)
  rabbet_sources(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src
                             ${PROJECT_SOURCE_DIR}/support)
  set_property(GLOBAL APPEND PROPERTY RABBET_PARTS ${name})
endfunction()
