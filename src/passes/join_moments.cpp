// sum((x - mean)^2) is sum(x^2) - sum(x) * mean, whose sums need one pass. Its terms cancel where the mean is far from
// zero, but in f32 they lose far less that way than x did when it was rounded to bf16.
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// The subtraction, if a node is such a sum over a batch. Else no_node.
NodeId centred_values(const Graph& graph, const Node& node) {
  const auto is_batch_sum = [](const Node& sum) {
    return sum.is<Reduce>() && sum.as<Reduce>().kind == Reduction::sum && sum.dtype == DType::f32 &&
           sum.as<Reduce>().axes[0] == 0 && sum.size() > 1;
  };
  if (!is_batch_sum(node) || !graph.operand(node, 0).is(Fn::square)) return no_node;
  const NodeId id = graph.operand(node, 0).operands[0];
  const Node& centred = graph[id];
  if (!centred.is(Fn::subtract) || !graph.operand(centred, 1).is(Fn::divide)) return no_node;
  const Node& x = graph.operand(centred, 0);
  const Node& mean = graph.operand(centred, 1);
  const Node& sum = graph.operand(mean, 0);
  const int64_t count = centred.size() / node.size();
  const bool matches = (x.is(Fn::cast) && x.dtype == DType::f32 ? graph.operand(x, 0) : x).dtype == DType::bf16 &&
                       is_batch_sum(sum) && sum.shape == node.shape && sum.operands[0] == centred.operands[0] &&
                       graph.literal_value(mean.operands[1]) == static_cast<double>(count);
  return matches ? id : no_node;
}

}  // namespace

Graph join_moments(Graph graph) {
  std::vector<bool> is_centred(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    if (const NodeId id = centred_values(graph, node); id != no_node) is_centred[id] = true;
  }
  if (!contains(is_centred, true)) return graph;
  return rewrite(graph, [&](Graph& out, Node& node, NodeId old) {
    if (centred_values(graph, graph[old]) != no_node) {
      const std::vector<NodeId> parts = out.operand(out.operand(node, 0), 0).operands;  // x and its mean
      node.operands = {out.add(Elementwise{Fn::square, DType::f32}, {parts[0]}, node.label)};
      const NodeId squares = out.append(node);
      const NodeId common = out.add(Fn::multiply, {out[parts[1]].operands[0], parts[1]}, node.label);
      const NodeId spread = out.add(Fn::subtract, {squares, common}, node.label);
      return out.add(Fn::maximum, {spread, out.add_literal({.real = 0}, DType::f32)}, node.label);
    }
    // Its other readers subtract again, so that all the work on the sums comes first and shares their kernel.
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (is_centred[graph[old].operands[i]] && !node.is(Fn::square))
        node.operands[i] = out.append(out.operand(node, i));
    }
    return out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
