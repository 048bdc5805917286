find_package(CLI11 2.1 REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)

add_executable(rabbet_cli)
rabbet_sources(rabbet_cli ${CMAKE_CURRENT_SOURCE_DIR})
set_target_properties(rabbet_cli PROPERTIES OUTPUT_NAME rabbet)
target_link_libraries(rabbet_cli PRIVATE rabbet_static CLI11::CLI11 fmt::fmt-header-only nlohmann_json::nlohmann_json)
