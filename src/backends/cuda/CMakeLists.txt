# Only NVIDIA's headers are needed here: the libraries are loaded when they are first used.
if(NOT RABBET_CUDA)
  return()
endif()

set(RABBET_CUDA_ROOTS "" CACHE STRING "Prefixes, each with include/ and lib/, that hold CUDA and cuDNN")
string(REPLACE ":" ";" roots "$ENV{RABBET_CUDA_ROOTS}")
list(APPEND roots ${RABBET_CUDA_ROOTS} $ENV{CUDA_HOME} /usr/local/cuda)
foreach(header cuda.h nvrtc.h cublasLt.h cudnn.h cufft.h cusolverDn.h crt/host_defines.h)
  string(MAKE_C_IDENTIFIER RABBET_${header} found)
  find_path(${found} ${header} HINTS ${roots} PATH_SUFFIXES include)
  mark_as_advanced(${found})
  if(NOT ${found})
    message(STATUS "Rabbet: ${header} was not found, so the CUDA back end is left out")
    return()
  endif()
  list(APPEND header_folders ${${found}})
endforeach()

# NVRTC finds these by the names that they are included under.
file(GLOB device_code CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src */device/*.cuh */device/*.h)
list(APPEND device_code core/box.h core/convert.h core/float8.h graph/scalar_math.h graph/elementwise.def)
list(TRANSFORM device_code PREPEND ${PROJECT_SOURCE_DIR}/src/ OUTPUT_VARIABLE device_paths)
add_custom_command(
  OUTPUT device_code.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src "-DFILES=${device_code}" -DOUTPUT=device_code.cpp
          -DHEADER=backends/cuda/runtime/device_code.h -DENTRY=rabbet::detail::cuda::DeviceFile
          -DFUNCTION=rabbet::detail::cuda::device_files -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${device_paths} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  VERBATIM)

rabbet_part(rabbet_cuda .)
target_sources(rabbet_cuda PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/device_code.cpp)
target_include_directories(rabbet_cuda SYSTEM PRIVATE ${header_folders})
target_link_libraries(rabbet_cuda PRIVATE ${CMAKE_DL_LIBS})
list(TRANSFORM header_folders REPLACE "/include$" "" OUTPUT_VARIABLE roots)
list(APPEND roots /usr/local/cuda)
list(REMOVE_DUPLICATES roots)
list(JOIN roots ":" roots)
set_property(SOURCE runtime/library.cpp APPEND PROPERTY COMPILE_DEFINITIONS RABBET_CUDA_ROOTS="${roots}")
set_property(GLOBAL APPEND PROPERTY RABBET_DEFINITIONS RABBET_WITH_CUDA)
set_property(GLOBAL PROPERTY RABBET_CUDA_HEADER_FOLDERS ${header_folders})
