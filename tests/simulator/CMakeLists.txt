# Stand-ins for NVIDIA's libraries, in build/simulator. docs/building.md says how to use them.
list(TRANSFORM cuda_headers APPEND /.. OUTPUT_VARIABLE prefixes)
file(STRINGS ${RABBET_cuda_h}/cuda.h version REGEX "^#define CUDA_VERSION ")
string(REGEX REPLACE "[^0-9]" "" version "${version}")
math(EXPR major "${version} / 1000")
math(EXPR minor "${version} % 1000 / 10")
find_library(RABBET_NVRTC libnvrtc.so.${major} HINTS ${prefixes} PATH_SUFFIXES lib64 lib)
mark_as_advanced(RABBET_NVRTC)
if(NOT RABBET_NVRTC)
  message(STATUS "Rabbet: NVRTC was not found, so the GPU simulator is left out")
  return()
endif()

set(folder ${PROJECT_BINARY_DIR}/simulator)
add_custom_target(simulator)

function(stand_in name file)
  add_library(simulated_${name} MODULE ${ARGN})
  set_target_properties(simulated_${name} PROPERTIES OUTPUT_NAME ${file} PREFIX "" SUFFIX "" LIBRARY_OUTPUT_DIRECTORY ${folder})
  target_include_directories(simulated_${name} SYSTEM PRIVATE ${cuda_headers})
  add_dependencies(simulator simulated_${name})
endfunction()

stand_in(driver libcuda.so.1
  arithmetic.cpp bulk_copy.cpp driver.cpp launch.cpp matrix.cpp memory.cpp parser.cpp scheduler.cpp synchronization.cpp)
target_include_directories(simulated_driver PRIVATE ..)
target_compile_options(simulated_driver PRIVATE -march=native -ffp-contract=off -fvisibility=hidden)
set_source_files_properties(driver.cpp launch.cpp parser.cpp PROPERTIES COMPILE_OPTIONS -O0)  # little time goes there
set_source_files_properties(arithmetic.cpp PROPERTIES COMPILE_OPTIONS -frounding-math)
set_source_files_properties(matrix.cpp PROPERTIES COMPILE_OPTIONS -O3)

stand_in(nvrtc libnvrtc.so.${major} nvrtc.cpp)
cmake_path(REPLACE_FILENAME RABBET_NVRTC libnvrtc-builtins.so.${major}.${minor} OUTPUT_VARIABLE builtins)
target_compile_definitions(simulated_nvrtc PRIVATE RABBET_NVRTC="${RABBET_NVRTC}" RABBET_NVRTC_BUILTINS="${builtins}")
target_link_libraries(simulated_nvrtc PRIVATE ${CMAKE_DL_LIBS})

stand_in(nccl libnccl.so.2 nccl.cpp)
target_link_libraries(simulated_nccl PRIVATE ${CMAKE_DL_LIBS})

if(EXISTS ${RABBET_cuda_h}/nvtx3)
  stand_in(profiler libnvtx_listener.so nvtx_listener.cpp)
endif()

# The libraries whose kernels are machine code load as an empty one, which turns their providers off.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
stand_in(nothing libnothing.so ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
set_target_properties(simulated_nothing PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
file(MAKE_DIRECTORY ${folder})
math(EXPR one_less "${major} - 1")
foreach(library cudnn.so.9 cublasLt.so.${major} cufft.so.${one_less} cusolver.so.${one_less})
  file(CREATE_LINK libnothing.so ${folder}/lib${library} SYMBOLIC)
endforeach()

# A test under the stand-ins. Few SMs make persistent kernels loop. RABBET_CUDA_ROOTS would bring in the real libraries.
function(add_simulated_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_property(TEST ${name} PROPERTY ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${PROJECT_BINARY_DIR}/simulator
    RABBET_SIMULATOR_SMS=set:4 RABBET_CUDA_ROOTS=unset: RABBET_CACHE_DIR=unset:)
endfunction()

# The generated kernels take long to compile, so only a sample of them runs.
add_simulated_test(simulated_gpu rabbet_tests --gtest_brief=1 --gtest_filter=*OwnKernels*:*/CApi.*/cuda:*TheCApi*:*Simulator*:*.NoContextIs*:*IsBeingCaptured*:*BadIndex*:*IntegersWrap*/cuda_compiled:*Graphs.*/cuda:*/Caches.*/cuda:*/Quantized.*/cuda:Of/Operations.*_cuda-*svd*)
set_tests_properties(simulated_gpu PROPERTIES ENVIRONMENT "RABBET_SIMULATOR_SEED=1;RABBET_CASE_STEP=100")
