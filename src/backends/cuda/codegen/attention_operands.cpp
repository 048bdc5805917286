#include "backends/cuda/codegen/attention_operands.h"

namespace rabbet::detail::cuda {

std::vector<NodeId> attention_operands(const Group& group) {
  const std::vector<NodeId>& operands = group.anchor()->operands;
  const NodeId bias = group.anchor()->bias();
  return {operands[0], operands[1], operands[2], group.graph.outputs[0], bias != no_node ? bias : operands[2]};
}

bool suits_tensor_cores(std::span<const TensorSpec> operands) {
  return std::ranges::all_of(operands.first(3), [&](const TensorSpec& one) {
    return one.dtype == operands[0].dtype && is_16bit_float(one.dtype) && one.shape.back() % 8 == 0 &&
           one.shape.back() <= 256;
  });
}

std::string bias_arguments(const Graph& graph, const Node& node) {
  if (node.bias() == no_node) return "void, Access::strided, true, false";
  const Node& bias = graph.operand(node, 3);
  const size_t rank = node.shape.size();
  const OperandLayout layout{&bias, broadcast_strides(bias.shape, bias.strides, rank)};
  const bool has_pairs = bias.shape.back() % 2 == 0 && layout.is_vector(rank - 1, 2);
  return cat(bias.dtype, has_pairs ? ", Access::vector, " : ", Access::strided, ", layout.strides[rank - 2] == 0, ", ",
             node.as<Attention>().bias_fills);
}

}  // namespace rabbet::detail::cuda
