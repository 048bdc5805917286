# Read by find_package(rabbet). It defines rabbet::rabbet.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/rabbet-targets.cmake)
