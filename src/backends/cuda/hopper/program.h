#pragma once

#include "backends/cuda/hopper/tiling.h"

namespace rabbet::detail::cuda::hopper {

/// The source names the kernel's template and holds its epilogue. Sizes and the depth of the pipeline are parameters,
/// so that one binary serves many layers.
Program program_for(const Group& group, const Problem& problem, const Schedule& schedule);

}  // namespace rabbet::detail::cuda::hopper
