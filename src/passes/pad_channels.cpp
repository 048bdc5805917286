#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {

Graph pad_channels(Graph graph, Precision precision, const Target& target) {
  return rewrite(std::move(graph), [&](Graph& out, Node& node, NodeId /*old*/) {
    const auto* conv = std::get_if<Conv>(&node.op);
    if (conv != nullptr && will_be_16bit(node.dtype, precision) && conv->groups == 1 && !conv->transposed &&
        !is_patch_embedding(out, node) && !(target.has_wgmma && has_taps_to_fold(out, node))) {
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
