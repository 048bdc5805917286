#pragma once

#include "backends/cuda/codegen/kernel_spec.h"
#include "backends/cuda/hopper/tiling.h"

namespace rabbet::detail::cuda::hopper {

/// The source names the kernel's template and holds its epilogue. Sizes and the depth of the pipeline are parameters,
/// so that one binary serves many layers.
KernelSpec gemm_kernel(const Group& group, const Problem& problem, const Schedule& schedule);

Fit attention_fit(const Group& group);
/// The likeliest to be fastest first.
std::vector<std::string> attention_candidates(const Group& group, const Target& target);
KernelSpec attention_kernel(const Group& group, const Target& target, const std::string& candidate);

}  // namespace rabbet::detail::cuda::hopper
