#pragma once

#include "core/stream.h"

namespace rabbet::detail::cuda {

/// The tool that listens to NVTX, such as Nsight Systems. Null if there is none, or if the build found no NVTX headers.
const Profiler* nvtx_profiler();

}  // namespace rabbet::detail::cuda
