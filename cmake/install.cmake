# The shared library that other projects link as rabbet::rabbet, and what `cmake --install` copies.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(RABBET_INSTALL AND RABBET_PROGRAMS)
  install(TARGETS rabbet_cli)
endif()
if(RABBET_NOTICES)  # the licences of the libraries that `./dev wheel` puts into the wheel
  install(FILES ${RABBET_NOTICES} DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT python)
endif()
if(RABBET_STATIC_CODECS)
  return()  # the codecs' archives are not position-independent, so no shared library can hold them
endif()

include(${CMAKE_CURRENT_LIST_DIR}/c_library.cmake)

get_property(parts GLOBAL PROPERTY RABBET_PARTS)
set(exports ${CMAKE_CURRENT_LIST_DIR}/install_exports.map)
add_library(rabbet_shared SHARED)
add_library(rabbet::rabbet ALIAS rabbet_shared)
target_link_libraries(rabbet_shared PRIVATE ${parts} PUBLIC Threads::Threads)
target_compile_features(rabbet_shared PUBLIC cxx_std_20)
target_include_directories(rabbet_shared PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# Devices and OpenMP's threads last as long as the process, so dlclose must leave their code in place.
target_link_options(rabbet_shared PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
# A minor release may add a field to a public struct, so programs are compiled again for it.
set_target_properties(rabbet_shared PROPERTIES
  OUTPUT_NAME rabbet EXPORT_NAME rabbet VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} LINK_DEPENDS ${exports})

if(RABBET_INSTALL)
  set(package ${CMAKE_INSTALL_LIBDIR}/cmake/rabbet)
  install(TARGETS rabbet_shared EXPORT rabbet)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/rabbet TYPE INCLUDE)
  install(EXPORT rabbet NAMESPACE rabbet:: FILE rabbet-targets.cmake DESTINATION ${package})
  install(FILES ${CMAKE_CURRENT_LIST_DIR}/install_config.cmake RENAME rabbet-config.cmake DESTINATION ${package})
  write_basic_package_version_file(rabbet-config-version.cmake COMPATIBILITY SameMajorVersion)
  install(FILES ${PROJECT_BINARY_DIR}/rabbet-config-version.cmake DESTINATION ${package})
  install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)
endif()
