rabbet_part(rabbet_engine core graph passes plan api c_api)
find_package(fmt 9 REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
target_link_libraries(rabbet_engine PRIVATE OpenMP::OpenMP_CXX Threads::Threads fmt::fmt-header-only)
target_include_directories(rabbet_engine SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(rabbet_engine PRIVATE XXH_INLINE_ALL)
set_property(SOURCE core/version.cpp c_api/status.cpp APPEND PROPERTY COMPILE_DEFINITIONS RABBET_VERSION="${PROJECT_VERSION}")

foreach(folder backends/collectives backends/cpu backends/cuda formats)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()

# Only the file that lists the back ends knows which were built.
get_property(optional_parts GLOBAL PROPERTY RABBET_DEFINITIONS)
set_property(SOURCE api/backends.cpp APPEND PROPERTY COMPILE_DEFINITIONS ${optional_parts})

# The command and the tests link this archive, so that they can be copied to another machine.
get_property(parts GLOBAL PROPERTY RABBET_PARTS)
add_library(rabbet_static STATIC)
target_link_libraries(rabbet_static PRIVATE ${parts})
target_include_directories(rabbet_static PUBLIC ${PROJECT_SOURCE_DIR}/include)
