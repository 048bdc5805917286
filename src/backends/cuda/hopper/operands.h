// The parameters that the GEMM and the halo kernel have in common.
#pragma once

#include "backends/cuda/codegen/gemm_operands.h"
#include "backends/cuda/hopper/problem.h"

namespace rabbet::detail::cuda::hopper {

TensorMapSpec with_box(TensorMapSpec spec, int64_t rows, int64_t lines = 1);

/// As a kernel spells it.
std::string name_of(Groups groups);
void bind_groups(Writer& writer, GroupParams& params, const Graph& graph, const GemmInputs& inputs);
/// For a later GEMM of a chain in TF32.
Packing permuted_weights(const Group& group, const GemmInputs& inputs, DeviceImpl& device);
/// Spreads the weights of mixed groups over their blocks' spans.
Packing block_diagonal(const Group& group, const GemmInputs& inputs, DeviceImpl& device);

}  // namespace rabbet::detail::cuda::hopper
