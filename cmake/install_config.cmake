# Read by find_package(rabbet). It defines rabbet::rabbet, and rabbet::c for the C API alone.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/rabbet-targets.cmake)
