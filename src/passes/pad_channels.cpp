#include <algorithm>
#include <utility>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// Zeros after an axis, up to this size.
NodeId padded_to(Graph& out, NodeId value, size_t axis, int64_t size, const std::string& label) {
  const Shape shape = out[value].shape;
  Pad pad{Shape(shape.size()), Shape(shape.size())};
  pad.after[axis] = size - shape[axis];
  return pad.after[axis] > 0 ? out.add(pad, {value, out.add_literal({}, out[value].dtype)}, label) : value;
}

class ChannelPadder {
 public:
  ChannelPadder(const Graph& graph, Precision precision, const Target& target)
      : graph_(graph),
        precision_(precision),
        target_(target),
        constant_(graph.constant_nodes()),
        uses_(graph.use_counts()),
        is_widened_(graph.nodes.size()) {
    for (const Node& node : graph.nodes) {
      if (takes_vectors(node) && graph.operand(node, 0).shape[1] % 8 != 0) widen_from(node.operands[0]);
    }
  }

  NodeId operator()(Graph& out, Node& node, NodeId old) const {
    const Node& original = graph_[old];
    if (takes_vectors(original)) {
      // Tensor-core kernels load 8 channels at a time; those for a network's first layer load 4.
      const int64_t given = out.operand(node, 0).shape[1];
      const int64_t channels = given <= 4 ? 4 : round_up(given, 8);
      if (is_widened_[original.operands[0]])
        node.operands[0] = zeroed(out, node.operands[0], graph_.operand(original, 0).shape[1], node.label);
      for (NodeId& operand : node.operands) operand = padded_to(out, operand, 1, channels, node.label);
    }
    if (is_widened_[old]) {
      const int64_t channels = std::exchange(node.shape[1], round_up(node.shape[1], 8));
      if (node.is<Conv>()) node.operands[1] = padded_to(out, node.operands[1], 0, node.shape[1], node.label);
      for (NodeId& id : node.operands) {
        const int64_t axis = std::ssize(out[id].shape) + 1 - std::ssize(node.shape);
        if (!node.is<Conv>() && axis >= 0 && out[id].shape[axis] == channels)
          id = padded_to(out, id, axis, node.shape[1], node.label);
      }
    }
    return out.append(std::move(node));
  }

 private:
  bool takes_vectors(const Node& node) const {
    const auto* conv = std::get_if<Conv>(&node.op);
    return conv != nullptr && will_be_16bit(node.dtype, precision_) && conv->groups == 1 && !conv->transposed &&
           !is_patch_embedding(graph_, node) && !(target_.has_wgmma && has_taps_to_fold(graph_, node));
  }

  /// A convolution whose result and epilogue have no other reader takes more filters, which spares the copy.
  void widen_from(NodeId id) {
    std::vector<NodeId> chain;
    while (uses_[id] == 1 && !constant_[id] && graph_[id].shape[1] > 1 && graph_[id].strides.empty()) {
      const Node& node = graph_[id];
      chain.push_back(id);
      if (takes_vectors(node) && constant_[node.operands[1]]) {
        for (const NodeId link : chain) is_widened_[link] = true;
        return;
      }
      const auto varies = [&](NodeId operand) { return !constant_[operand]; };
      if (!node.is<Elementwise>() || !is_floating(node.dtype) || std::ranges::count_if(node.operands, varies) != 1)
        return;
      id = *std::ranges::find_if(node.operands, varies);
      if (graph_[id].shape != node.shape) return;
    }
  }

  /// Zero filters make NaN of an infinity, and so may the epilogue of a zero.
  static NodeId zeroed(Graph& out, NodeId image, int64_t channels, const std::string& label) {
    Shape along(out[image].shape.size() - 1, 1);
    along[0] = out[image].shape[1];
    const NodeId channel = out.add_reshape(out.add(Iota{along[0]}, {}), along);
    const NodeId is_real = out.add(Fn::less, {channel, out.add_literal({.whole = channels}, DType::i64)});
    return out.add(Fn::where, {is_real, image, out.add_literal({}, out[image].dtype)}, label);
  }

  const Graph& graph_;
  Precision precision_;
  const Target& target_;
  std::vector<bool> constant_;
  std::vector<int> uses_;
  std::vector<bool> is_widened_;
};

}  // namespace

Graph pad_channels(const Graph& graph, Precision precision, const Target& target) {
  return rewrite(graph, ChannelPadder(graph, precision, target));
}

Graph pad_products(Graph graph) {
  const std::vector<bool> constant = graph.constant_nodes();
  return rewrite(graph, [&](Graph& out, Node& node, NodeId old) {
    if (!node.is<MatMul>() || !is_16bit_float(node.dtype) || !constant[graph[old].operands[1]])
      return out.append(std::move(node));
    const Shape weights = out.operand(node, 1).shape;
    // The copy of the rows must be small beside the product.
    if (weights.size() == 2 && weights[0] % 8 != 0 && weights[1] >= 128 && node.size() >= 1 << 18) {
      const int64_t depth = round_up(weights[0], 8);
      const NodeId rows = padded_to(out, node.operands[0], out.operand(node, 0).shape.size() - 1, depth, node.label);
      node.operands = {out.add_copy(rows, row_major_strides(out[rows].shape), node.label),
                       padded_to(out, node.operands[1], 0, depth, node.label)};
    }
    return out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
