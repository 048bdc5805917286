// The host's side of device/deferred_norm.cuh: a merged group that is a GEMM, a norm of its rows and another GEMM.
// It is one step of two launches, so that the autotuner can time it against the three.
#pragma once

#include "backends/cuda/hopper/problem.h"

namespace rabbet::detail::cuda::hopper {

bool has_deferred_norm(const Group& group);
Fit deferred_norm_fit(const Group& group, const Target& target);
/// Each names the two GEMMs' tiles, as in "128x192+128x256".
std::vector<std::string> deferred_norm_candidates(const Group& group, const Target& target, Tune effort);
std::unique_ptr<Kernel> deferred_norm_kernel(const Group& group, DeviceImpl& device, const std::string& candidate);

/// Returns it as an argument of either GEMM.
std::string declare_norm(Writer& writer, const Graph& graph, const GemmProblem& gemm, const NormPart& part);

}  // namespace rabbet::detail::cuda::hopper
