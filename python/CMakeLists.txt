# The `rabbet` Python package. It is put together in build/python, from where the tests import it.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/rabbet)
nanobind_add_module(rabbet_python STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN rabbet)
rabbet_sources(rabbet_python src)
get_target_property(nanobind_library rabbet_python LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX "^nanobind")
target_compile_options(${nanobind_library} PRIVATE -Wno-shadow)
set_target_properties(rabbet_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
target_link_libraries(rabbet_python PRIVATE rabbet_static)
target_include_directories(rabbet_python PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/support)
# Every symbol but the entry stays inside, where it cannot meet those of another package or of another libstdc++.
target_link_options(rabbet_python PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/rabbet rabbet/*.py rabbet/*.pyi rabbet/py.typed)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/rabbet/${source} ${package}/${source} SYMBOLIC)
endforeach()

# For `rabbet quantize`, which hands over to this package.
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/interpreter "${Python_EXECUTABLE}\n")

if(SKBUILD)
  install(TARGETS rabbet_python LIBRARY DESTINATION rabbet COMPONENT python)
  install(TARGETS rabbet_cli RUNTIME DESTINATION rabbet/bin COMPONENT python)
endif()
