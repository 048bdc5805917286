# libFuzzer programs for the readers. They link the same objects as the tests.
if(NOT RABBET_FUZZERS)
  # Never built: it tells clang-tidy how to read them.
  file(GLOB sources *.cpp)
  add_library(fuzzer_sources OBJECT EXCLUDE_FROM_ALL ${sources})
  target_link_libraries(fuzzer_sources PRIVATE rabbet_static)
  target_include_directories(fuzzer_sources SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
  return()
endif()

set(coverage -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp)
target_compile_options(rabbet_formats PRIVATE ${coverage})
file(GLOB shape_rules ${PROJECT_SOURCE_DIR}/src/api/*.cpp ${PROJECT_SOURCE_DIR}/src/graph/shape_rules.cpp)
set_property(SOURCE ${shape_rules} TARGET_DIRECTORY rabbet_engine APPEND PROPERTY COMPILE_OPTIONS ${coverage})

add_custom_target(fuzzers)
foreach(format onnx npy safetensors)
  add_executable(fuzz_${format} ${format}.cpp)
  target_link_libraries(fuzz_${format} PRIVATE rabbet_static)
  target_link_options(fuzz_${format} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers fuzz_${format})
endforeach()
target_sources(fuzz_onnx PRIVATE protobuf_mutator.cpp)
target_include_directories(fuzz_onnx SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
