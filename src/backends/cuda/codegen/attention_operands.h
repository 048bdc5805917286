// What the attention kernels' set-ups share.
#pragma once

#include "backends/cuda/codegen/writer.h"

namespace rabbet::detail::cuda {

/// q, k, v, the result, and the bias. Where there is no bias, v stands in for its strides.
std::vector<NodeId> attention_operands(const Group& group);

/// Whether the kernels on tensor cores take q, k and v of these types and head sizes.
bool suits_tensor_cores(std::span<const TensorSpec> operands);
inline bool suits_tensor_cores(const Group& group) {
  return suits_tensor_cores(group.graph.specs_of(group.anchor()->operands));
}

/// The template arguments of device/softmax.cuh's TileBias.
std::string bias_arguments(const Graph& graph, const Node& node);

}  // namespace rabbet::detail::cuda
