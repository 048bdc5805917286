# Never built: it tells clang-tidy how to read the file. check.cmake builds consumer/ against an installed copy.
add_library(consumer_source OBJECT EXCLUDE_FROM_ALL consumer/main.cpp)
target_link_libraries(consumer_source PRIVATE rabbet_static)

if(RABBET_INSTALL AND TARGET rabbet_shared)
  add_test(NAME install COMMAND ${CMAKE_COMMAND}
    -DSOURCE_DIR=${PROJECT_SOURCE_DIR} -DBUILD_DIR=${PROJECT_BINARY_DIR} -DARCHIVE=$<TARGET_FILE:rabbet_static>
    -DNM=${CMAKE_NM} -DCXX=${CMAKE_CXX_COMPILER} "-DCXX_FLAGS=${CMAKE_CXX_FLAGS}" "-DGENERATOR=${CMAKE_GENERATOR}"
    -DPROGRAMS=${RABBET_PROGRAMS} -P ${CMAKE_CURRENT_SOURCE_DIR}/check.cmake)
endif()
