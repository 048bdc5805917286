// Finds softmax(q @ k^T * scale + bias) @ v, with the scale in any of its usual places, and with or without the guard
// that PyTorch puts after the softmax.
#include <algorithm>
#include <cmath>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

Permute last_two_swapped(size_t rank) {
  Axes order = row_major_order(rank);
  std::swap(order[rank - 2], order[rank - 1]);
  return {order};
}

class Matcher {
 public:
  Matcher(Graph& graph, const std::vector<std::string>& kept) : graph_(graph), kept_(kept) {}

  /// The fused form of a matmul, or no_node.
  NodeId fuse(const Node& weighted_sum) {
    NodeId scores = softmax_operand(unguarded(uncast(weighted_sum.operands[0])));
    if (scores == no_node) return no_node;
    NodeId bias = no_node;
    if (const Node& sum = graph_[scores]; sum.is(Fn::add)) {
      const size_t side = is_product(sum.operands[0]) ? 0 : 1;
      bias = sum.operands[1 - side];
      scores = sum.operands[side];
    }
    const Node product = graph_[unscaled(scores, op_.scale)];
    if (!product.is<MatMul>() || product.shape != graph_.operand(weighted_sum, 0).shape || is_kept(product) ||
        is_kept(weighted_sum))
      return no_node;

    const NodeId q = unscaled(product.operands[0], op_.scale);
    const NodeId k = unscaled(transposed(unscaled(product.operands[1], op_.scale)), op_.scale);
    std::vector operands{q, k, weighted_sum.operands[1]};
    const auto fits = [&](NodeId id) {
      const Node& node = graph_[id];
      return node.dtype == weighted_sum.dtype && node.shape.size() == product.shape.size() &&
             node.shape.back() % 8 == 0 && node.shape.back() <= Attention::widest_head;
    };
    if (!std::ranges::all_of(operands, fits) || !std::isfinite(op_.scale)) return no_node;
    if (bias != no_node) {
      if (compute_type(graph_[bias].dtype) != DType::f32) return no_node;
      Shape shape = graph_[bias].shape;
      shape.insert(shape.begin(), product.shape.size() - shape.size(), 1);
      operands.push_back(graph_.add_reshape(bias, shape));
    }
    share_heads(operands);
    return graph_.add_reshape(graph_.add(op_, operands, weighted_sum.label), weighted_sum.shape);
  }

 private:
  bool is_kept(const Node& node) const { return std::ranges::count(kept_, node.label) > 0; }

  NodeId uncast(NodeId id) const {
    const auto is_float32_or_less = [&](NodeId value) { return compute_type(graph_[value].dtype) == DType::f32; };
    while (graph_[id].is(Fn::cast) && is_float32_or_less(id) && is_float32_or_less(graph_[id].operands[0]))
      id = graph_[id].operands[0];
    return id;
  }

  /// p, if the node is where(isnan(p), 0, p).
  NodeId unguarded(NodeId id) {
    const Node& node = graph_[id];
    if (!node.is(Fn::where) || !graph_.operand(node, 0).is(Fn::isnan) ||
        graph_.operand(node, 0).operands[0] != node.operands[2] || graph_.literal_value(node.operands[1]) != 0.0) {
      return id;
    }
    op_.zero_for_nan = true;
    return uncast(node.operands[2]);
  }

  bool reduces_last_axis(NodeId id, Reduction kind, NodeId operand) const {
    const Node& node = graph_[id];
    return node.is<Reduce>() && node.as<Reduce>().kind == kind && node.operands[0] == operand &&
           node.as<Reduce>().axes == Axes{std::ssize(node.shape) - 1};
  }

  /// x, if the node is what `softmax(x)` records. Otherwise no_node.
  NodeId softmax_operand(NodeId id) const {
    const Node& node = graph_[id];
    if (!node.is(Fn::multiply) || is_kept(node)) return no_node;
    const Node& powers = graph_.operand(node, 0);
    const Node& inverse = graph_.operand(node, 1);
    if (!powers.is(Fn::exp) || !inverse.is(Fn::reciprocal) ||
        !reduces_last_axis(inverse.operands[0], Reduction::sum, node.operands[0]))
      return no_node;
    const Node& shifted = graph_.operand(powers, 0);
    if (!shifted.is(Fn::subtract) || !reduces_last_axis(shifted.operands[1], Reduction::max, shifted.operands[0]))
      return no_node;
    return uncast(shifted.operands[0]);
  }

  /// What is left of a value without the numbers that multiply it, which go into `scale`.
  NodeId unscaled(NodeId id, double& scale) const {
    for (;;) {
      const Node& node = graph_[id];
      if (!node.is(Fn::multiply) && !node.is(Fn::divide)) return id;
      const size_t side = node.is(Fn::multiply) && graph_.literal_value(node.operands[0]) ? 1 : 0;
      const std::optional<double> number = graph_.literal_value(node.operands[1 - side]);
      if (!number || graph_.operand(node, side).spec() != node.spec()) return id;
      scale = node.is(Fn::multiply) ? scale * *number : scale / *number;
      id = node.operands[side];
    }
  }

  bool is_product(NodeId id) const {
    double ignored = 1;
    return graph_[unscaled(id, ignored)].is<MatMul>();
  }

  NodeId transposed(NodeId id) {
    const Permute swap = last_two_swapped(graph_[id].shape.size());
    return graph_[id].is<Permute>() && graph_[id].as<Permute>().order == swap.order ? graph_[id].operands[0]
                                                                                    : graph_.add(swap, {id});
  }

  /// [batch, groups, copies, length, size], if a value merges that broadcast's groups and copies into its heads.
  std::optional<Shape> repeated_heads(NodeId id) const {
    const Node& node = graph_[id];
    if (!node.is<Reshape>() || !graph_.operand(node, 0).is<Broadcast>()) return std::nullopt;
    const Shape& spread = graph_.operand(node, 0).shape;
    if (spread.size() != 5 || node.shape != Shape{spread[0], spread[1] * spread[2], spread[3], spread[4]})
      return std::nullopt;
    return spread;
  }

  /// Splits the heads of all operands into groups, so that keys and values need not be copied for each head.
  void share_heads(std::vector<NodeId>& operands) {
    const std::optional<Shape> keys = repeated_heads(operands[1]);
    const std::optional<Shape> values = repeated_heads(operands[2]);
    if (!keys || !values || (*keys)[1] != (*values)[1] || (*keys)[2] != (*values)[2] || (*keys)[1] * (*keys)[2] == 1)
      return;
    for (NodeId& id : operands) {
      const Shape shape = graph_[id].shape;
      const bool per_head = shape[1] > 1;
      id = graph_.add_reshape(id, {shape[0], per_head ? (*keys)[1] : 1, per_head ? (*keys)[2] : 1, shape[2], shape[3]});
    }
  }

  Graph& graph_;
  const std::vector<std::string>& kept_;
  Attention op_;
};

}  // namespace

Graph recognize_attention(Graph graph, const CompileOptions& options) {
  const std::vector<bool> constant = graph.constant_nodes();
  return rewrite(std::move(graph), [&](Graph& out, Node& node, NodeId old) {
    if (node.is<MatMul>() && !constant[old] && will_be_narrow(node.dtype, options.precision)) {
      if (const NodeId fused = Matcher(out, options.keep_f32).fuse(node); fused != no_node) return fused;
    }
    return out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
