#include <algorithm>

#include "plan/builder.h"

namespace rabbet::detail {
namespace {

double multiply_adds(const Graph& graph, const Node& node) {
  const auto results = static_cast<double>(node.size());
  if (node.is<MatMul>() || node.is<PackedMatMul>())
    return results * static_cast<double>(graph.operand(node, 0).shape.back());
  if (node.is<Conv>()) {
    // Each element of the result, or of a transposed convolution's image, meets one slice of the weight.
    const Node& weight = graph.operand(node, 1);
    const int64_t slice = weight.size() / weight.shape[0];
    const Node& met = node.as<Conv>().transposed ? graph.operand(node, 0) : node;
    return static_cast<double>(met.size()) * static_cast<double>(slice);
  }
  if (node.is<Attention>()) {
    const Shape& keys = graph.operand(node, 1).shape;
    const int64_t queries = node.size() / node.shape.back();
    return static_cast<double>(queries) * static_cast<double>(keys.end()[-2] * (keys.back() + node.shape.back()));
  }
  if (node.is<ConvWeightGradient>())
    return results * static_cast<double>(graph.operand(node, 1).size()) / static_cast<double>(node.shape[0]);
  if (node.is<AttentionGradient>()) {
    // Five products, of which a causal mask spares half.
    const auto keys = static_cast<double>(graph.operand(node, 1).shape.end()[-2]);
    return (node.as<AttentionGradient>().is_causal ? 2.5 : 5) * static_cast<double>(graph.operand(node, 0).size()) *
           keys;
  }
  if (node.is<Recurrence>())
    return static_cast<double>(graph.operand(node, 0).size()) * static_cast<double>(node.shape.back());
  return 0;
}

/// Broadcasts and overlapping windows show an element many times.
int64_t distinct_elements(const Node& input) {
  int64_t count = 1;
  for (size_t axis = 0; axis < input.shape.size(); ++axis) count *= input.strides[axis] == 0 ? 1 : input.shape[axis];
  return std::min(count, static_cast<int64_t>(extent_of(input.shape, input.strides).size()));
}

int64_t elements_read(const Graph& graph, NodeId input) {
  const int64_t all = distinct_elements(graph[input]);
  int64_t read = 0;
  for (const Node& node : graph.nodes) {
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const bool only_appends = node.is<Append>() && i == 0 && graph.nodes.back().is<Append>();
      if (node.operands[i] == input && !only_appends) read += node.is<Gather>() && i == 0 ? node.size() : all;
    }
  }
  return std::min(read, all);
}

}  // namespace

Work work_of(const Group& group) {
  const Graph& graph = group.graph;
  Work work;
  for (const Node& node : graph.nodes) {
    const double count = multiply_adds(graph, node);
    if (count == 0) continue;
    work.operations += 2 * count;
    work.dtype = graph.operand(node, 0).dtype;
    work.tf32 = group.allow_tf32 && work.dtype == DType::f32;
  }
  for (const NodeId id : graph.inputs) {
    if (!graph[id].is_immediate()) work.bytes += elements_read(graph, id) * size_of(graph[id].dtype);
  }
  for (const NodeId id : graph.outputs)
    work.bytes += byte_count(graph[graph[id].is<Append>() ? graph[id].operands[1] : id].spec());
  return work;
}

}  // namespace rabbet::detail
