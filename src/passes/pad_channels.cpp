#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {

Graph pad_channels(const Graph& graph, Precision precision) {
  const bool lowered = precision == Precision::f16 || precision == Precision::bf16;
  return rewrite(graph, [&](Graph& out, Node& node, NodeId /*old*/) {
    const auto* conv = std::get_if<Conv>(&node.op);
    const bool narrow = is_narrow(node.dtype) || (lowered && node.dtype == DType::f32);
    if (conv != nullptr && narrow && conv->groups == 1 && !conv->transposed) {
      // Tensor-core kernels load 8 channels at a time; those for a network's first layer load 4.
      const int64_t channels = out.operand(node, 0).shape[1];
      Pad pad{Shape(node.shape.size(), 0), Shape(node.shape.size(), 0)};
      pad.after[1] = (channels <= 4 ? 4 : round_up(channels, 8)) - channels;
      for (NodeId& operand : node.operands) {
        if (pad.after[1] > 0) operand = out.add(pad, {operand, out.add_literal({}, node.dtype)}, node.label);
      }
    }
    return out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
