// The host's side of device/column_sums.cuh: a merged group that is a GEMM and sums over all the rows of its result.
// It is one step of two launches. The second adds up the CTAs' sums, and does the work that follows from them.
#pragma once

#include "backends/cuda/hopper/tiling.h"

namespace rabbet::detail::cuda::hopper {

bool has_column_sums(const Group& group);
Fit column_sums_fit(const Group& group, const Target& target);
std::vector<std::string> column_sums_candidates(const Group& group, const Target& target, Tune effort);
std::unique_ptr<Kernel> column_sums_kernel(const Group& group, DeviceImpl& device, const std::string& candidate);

/// Returns it as an argument of the GEMM.
std::string declare_column_sums(Writer& writer, const Graph& graph, const Problem& problem, const Schedule& schedule);

}  // namespace rabbet::detail::cuda::hopper
