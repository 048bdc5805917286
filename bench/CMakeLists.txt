foreach(name convolutions operations)
  add_executable(rabbet_bench_${name} ${name}.cpp)
  target_link_libraries(rabbet_bench_${name} PRIVATE rabbet_static)
endforeach()
