// The host's side of device/attention_epilogue.cuh.
#pragma once

#include "backends/cuda/hopper/problem.h"

namespace rabbet::detail::cuda::hopper {

/// Cuts a GEMM into sequences, for the attention that is its group's output. Throws an Error if they do not suit.
void add_attention(Problem& problem, const Graph& graph);

/// Returns the parameters and the operation, as arguments.
std::string declare_attention(Writer& writer, const Graph& graph, const GemmProblem& gemm,
                              const FusedAttention& attention);

}  // namespace rabbet::detail::cuda::hopper
