#pragma once

#include <span>

namespace rabbet::detail::cuda {

struct DeviceFile {
  const char* name;  ///< As it is included: its path under src/.
  const char* text;
};

/// The headers that Rabbet's kernels include. The build embeds them.
std::span<const DeviceFile> device_files();

}  // namespace rabbet::detail::cuda
