// Which release of CUDA a library is taken from. One build runs on CUDA 12 and 13.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/runtime/library.h"

namespace rabbet::detail::cuda {

constexpr int oldest_cuda = 12;
constexpr int newest_cuda = 13;

/// The major versions that the driver runs, or all without one. First comes the one that the process uses already, or
/// whose libraries are nearest, so that Rabbet and torch share theirs.
const std::vector<int>& toolkit_majors();

/// "libnvrtc.so.13".
std::string toolkit_soname(std::string_view name, int major);

/// The first that loads. Otherwise one whose use fails with `title` and what to install.
const Library* toolkit_library(std::string_view title, const std::function<Library(int major)>& load);

/// The sentence that says how to get NVRTC, cuBLAS, cuFFT and cuSOLVER of that release, or else of one that the driver
/// runs.
std::string install_advice(int major = 0);

}  // namespace rabbet::detail::cuda
