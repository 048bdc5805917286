// From CUDA source to a loaded function.
#pragma once

#include <string>
#include <vector>

#include "core/device.h"

struct CUfunc_st;

namespace rabbet::detail::cuda {

/// Throws, with the reason, if NVRTC cannot be loaded.
std::string compiler_version();

/// A cubin, or PTX for a GPU that is newer than NVRTC. It needs no GPU. An error carries the compiler's log.
std::string compile_cubin(const std::string& source, int compute_capability, const std::vector<std::string>& options);

/// The same, through the disk cache. The source may include Rabbet's device headers.
std::string kernel_cubin(const std::string& source, int compute_capability);

/// Compiles and loads such a source once for each device. It stays loaded.
CUfunc_st* kernel_function(DeviceImpl& device, const std::string& source, const std::string& name);

}  // namespace rabbet::detail::cuda
