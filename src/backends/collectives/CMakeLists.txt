rabbet_part(rabbet_collectives)
target_sources(rabbet_collectives PRIVATE meeting.cpp provider.cpp)

# Not through its CMake package, which has one place and one list of dependencies for each distribution.
find_path(GLOO_INCLUDE_DIR gloo/allreduce.h)
find_library(GLOO_LIBRARY gloo)
if(RABBET_GLOO AND GLOO_INCLUDE_DIR AND GLOO_LIBRARY)
  target_sources(rabbet_collectives PRIVATE gloo.cpp)
  target_include_directories(rabbet_collectives SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})
  target_link_libraries(rabbet_collectives PRIVATE ${GLOO_LIBRARY})
  set_property(GLOBAL APPEND PROPERTY RABBET_DEFINITIONS RABBET_WITH_GLOO)
elseif(RABBET_GLOO)
  message(STATUS "Gloo was not found: a communicator on the CPU can have only one rank")
endif()
