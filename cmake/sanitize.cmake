# The `asan` preset: Clang with AddressSanitizer and UBSan, arranged to compile quickly, since CI builds it from nothing.
add_compile_options(
  -O1 -gline-tables-only -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all
  -Wno-deprecated-declarations -Wno-pass-failed  # GCC 12's own headers, and loops that the checks keep scalar
  "SHELL:-Xclang -fno-pch-timestamp")            # for ccache
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=address,undefined -fuse-ld=lld)

# Installing LLVM's OpenMP removes its other versions. With GCC's, Clang runs the parts of a parallel loop in turn.
execute_process(COMMAND g++ -print-file-name= OUTPUT_VARIABLE gcc_folder OUTPUT_STRIP_TRAILING_WHITESPACE)
set(OpenMP_CXX_FLAGS -fopenmp=libgomp CACHE STRING "")
set(OpenMP_CXX_LIB_NAMES gomp CACHE STRING "")
set(OpenMP_gomp_LIBRARY ${gcc_folder}libgomp.so CACHE FILEPATH "")
add_compile_options(-idirafter${gcc_folder}include)

function(shorten_sanitized_build)
  set(standard algorithm array atomic chrono cmath functional map memory mutex numeric optional ranges set span sstream
    string unordered_map variant vector)
  list(TRANSFORM standard REPLACE ".+" "<\\0>")
  foreach(target rabbet_engine rabbet_formats rabbet_cuda rabbet_tests)
    if(TARGET ${target})
      target_precompile_headers(${target} PRIVATE ${standard})
    endif()
  endforeach()
  if(TARGET rabbet_tests)
    target_precompile_headers(rabbet_tests PRIVATE <gmock/gmock.h>)
    # Clang refuses a header that was precompiled at another level of optimisation.
    get_target_property(tests rabbet_tests SOURCES)
    foreach(file IN LISTS tests)
      get_source_file_property(own_options ${file} TARGET_DIRECTORY rabbet_tests COMPILE_OPTIONS)
      if(own_options)
        set_property(SOURCE ${file} TARGET_DIRECTORY rabbet_tests PROPERTY SKIP_PRECOMPILE_HEADERS ON)
      endif()
    endforeach()
  endif()
  # Little of a run's time goes into these.
  target_compile_options(rabbet_formats PRIVATE -O0)
  set_property(SOURCE src/backends/cpu/eigen/provider.cpp TARGET_DIRECTORY rabbet_cpu PROPERTY COMPILE_OPTIONS -O0)
  if(TARGET rabbet_cuda)
    target_compile_options(rabbet_cuda PRIVATE -O0)
  endif()
endfunction()
cmake_language(DEFER CALL shorten_sanitized_build)
