# librabbet_c exports the C API alone. So it can share a process with any C++ library, or another copy of Rabbet.
set(c_library_folder ${PROJECT_BINARY_DIR})
if(RABBET_PYTHON_PACKAGE)
  set(c_library_folder ${PROJECT_BINARY_DIR}/python/rabbet/lib)
  file(MAKE_DIRECTORY ${c_library_folder} ${c_library_folder}/../include/rabbet)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include/rabbet/c_api.h ${c_library_folder}/../include/rabbet/c_api.h SYMBOLIC)
endif()

get_property(parts GLOBAL PROPERTY RABBET_PARTS)
add_library(rabbet_c SHARED)
add_library(rabbet::c ALIAS rabbet_c)
target_link_libraries(rabbet_c PRIVATE ${parts})
target_include_directories(rabbet_c PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_options(rabbet_c PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/c_exports.map LINKER:-z,nodelete)
set_target_properties(rabbet_c PROPERTIES EXPORT_NAME c LIBRARY_OUTPUT_DIRECTORY ${c_library_folder})

add_custom_target(rabbet_libraries)  # with the plug-in, if that is built
add_dependencies(rabbet_libraries rabbet_c)

if(SKBUILD)
  install(TARGETS rabbet_c LIBRARY DESTINATION rabbet/lib COMPONENT python)
  install(FILES ${PROJECT_SOURCE_DIR}/include/rabbet/c_api.h DESTINATION rabbet/include/rabbet COMPONENT python)
elseif(RABBET_INSTALL)
  install(TARGETS rabbet_c EXPORT rabbet)
endif()
