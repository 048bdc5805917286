option(RABBET_HIGHWAY_HEADERS_ONLY "Choose the instruction set without libhwy; for GCC on x86-64, without tests" OFF)

find_package(hwy CONFIG REQUIRED)
find_package(Eigen3 CONFIG REQUIRED)  # asked for a version, it refuses any later major one
if(Eigen3_VERSION VERSION_LESS 3.4)
  message(FATAL_ERROR "Rabbet needs Eigen 3.4 or later, and found ${Eigen3_VERSION}")
endif()

rabbet_part(rabbet_cpu reference loops fused gemm eigen)
target_sources(rabbet_cpu PRIVATE device.cpp)
target_link_libraries(rabbet_cpu PRIVATE Eigen3::Eigen)
# Eigen's assertions abort. Without the last, version 5 would have the SVD compiled for each choice of factors.
target_compile_definitions(rabbet_cpu PRIVATE EIGEN_DONT_PARALLELIZE EIGEN_NO_DEBUG EIGEN_NO_DEPRECATED_WARNING)
if(RABBET_HIGHWAY_HEADERS_ONLY)
  target_sources(rabbet_cpu PRIVATE highway_dispatch.cpp)
  target_include_directories(rabbet_cpu SYSTEM PRIVATE $<TARGET_PROPERTY:hwy::hwy,INTERFACE_INCLUDE_DIRECTORIES>)
else()
  target_link_libraries(rabbet_cpu PRIVATE hwy::hwy)
endif()
# Loops with selects in them vectorise only if floating point cannot trap. Contraction stays off, so that a value's bits
# do not depend on whether it falls in a loop's body or its tail.
target_compile_options(rabbet_cpu PRIVATE -fopenmp-simd -fno-trapping-math -ffp-contract=off
  $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
# An FFT has no use for the products of infinities that C's rules recover.
target_compile_options(rabbet_cpu PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fcx-limited-range>)
# Each instruction set is one more copy to compile. These remain: the baseline, AVX2, AVX-512 and NEON.
target_compile_definitions(rabbet_cpu PRIVATE HWY_DISABLED_TARGETS=RABBET_UNUSED_TARGETS
  "RABBET_UNUSED_TARGETS=(HWY_SSSE3|HWY_SSE4|(HWY_AVX3-1)|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")

# Not through its CMake package, which on Debian asks for OpenCL's headers.
find_path(ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl.hpp)
find_library(ONEDNN_LIBRARY dnnl)
if(RABBET_ONEDNN AND ONEDNN_INCLUDE_DIR AND ONEDNN_LIBRARY)
  rabbet_part(rabbet_onednn onednn)
  target_include_directories(rabbet_onednn SYSTEM PRIVATE ${ONEDNN_INCLUDE_DIR})
  target_link_libraries(rabbet_onednn PRIVATE ${ONEDNN_LIBRARY})
  set_property(GLOBAL APPEND PROPERTY RABBET_DEFINITIONS RABBET_WITH_ONEDNN)
elseif(RABBET_ONEDNN)
  message(STATUS "oneDNN was not found: convolutions and matrix products will use Rabbet's own kernels alone")
endif()
