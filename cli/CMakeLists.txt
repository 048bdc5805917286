find_package(CLI11 2.1 REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_path(UTFCPP_INCLUDE_DIR utf8.h PATH_SUFFIXES utf8cpp REQUIRED)

add_executable(rabbet_cli)
rabbet_sources(rabbet_cli ${CMAKE_CURRENT_SOURCE_DIR})
set_target_properties(rabbet_cli PROPERTIES OUTPUT_NAME rabbet)
target_link_libraries(rabbet_cli PRIVATE rabbet_static CLI11::CLI11 fmt::fmt-header-only nlohmann_json::nlohmann_json)

set(page ${CMAKE_CURRENT_SOURCE_DIR}/page)
file(GLOB page_files CONFIGURE_DEPENDS RELATIVE ${page} page/*)
list(TRANSFORM page_files PREPEND ${page}/ OUTPUT_VARIABLE page_paths)
add_custom_command(
  OUTPUT page_files.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${page} "-DFILES=${page_files}" -DOUTPUT=page_files.cpp -DHEADER=profile.h
          -DENTRY=rabbet::cli::PageFile -DFUNCTION=rabbet::cli::page_files -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${page_paths} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  VERBATIM)
target_sources(rabbet_cli PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/page_files.cpp)
target_include_directories(rabbet_cli PRIVATE ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/support)
target_include_directories(rabbet_cli SYSTEM PRIVATE ${UTFCPP_INCLUDE_DIR})
