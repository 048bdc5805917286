// A classifier reads one token of its last layer, and a decoder the last one's logits. No other row is needed.
#include <algorithm>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// The part of a value that is read, or nothing for all of it.
using Part = std::optional<Slice>;

std::optional<int64_t> axis_before_reshape(const Shape& before, const Shape& after, int64_t axis) {
  const int64_t outer = element_count(std::span(after).first(axis));
  for (int64_t i = 0; i < std::ssize(before); ++i) {
    if (before[i] == after[axis] && element_count(std::span(before).first(i)) == outer) return i;
  }
  return std::nullopt;
}

/// What a node reads of each operand for a part of its result. Empty if it cannot be computed in parts.
std::vector<Part> parts_read(const Graph& graph, const Node& node, const Slice& part) {
  const auto along = [&](int64_t axis) { return Part(Slice{axis, part.start, part.count, part.step}); };
  if (node.is<Permute>()) return {along(node.as<Permute>().order[part.axis])};
  if (node.is<Reshape>()) {
    const auto axis = axis_before_reshape(graph.operand(node, 0).shape, node.shape, part.axis);
    return axis ? std::vector{along(*axis)} : std::vector<Part>{};
  }
  const bool multiplies = node.is<MatMul>() || node.is<Attention>();
  const bool is_rowwise = multiplies ? part.axis + 2 == std::ssize(node.shape)
                                     : node.is<Reduce>() || (node.is<Elementwise>() && node.strides.empty());
  std::vector<Part> parts;
  for (size_t i = 0; is_rowwise && i < node.operands.size(); ++i) {
    const Shape& shape = graph.operand(node, i).shape;
    const int64_t axis = part.axis - std::ssize(node.shape) + std::ssize(shape);
    const bool is_right_operand = multiplies && (i == 1 || i == 2);
    parts.push_back(!is_right_operand && axis >= 0 && shape[axis] > 1 ? along(axis) : std::nullopt);
  }
  return parts;
}

/// For each value, the one part that all of its readers need.
std::vector<Part> parts_needed(const Graph& graph) {
  std::vector<Part> needed(graph.nodes.size());
  std::vector<bool> is_read(graph.nodes.size());
  const auto read = [&](NodeId id, const Part& part) {
    const bool agrees = !is_read[id] || (part && needed[id] && part->fields() == needed[id]->fields());
    needed[id] = agrees ? part : std::nullopt;
    is_read[id] = true;
  };
  for (const NodeId output : graph.outputs) read(output, std::nullopt);
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    std::vector<Part> parts = needed[id] ? parts_read(graph, node, *needed[id]) : std::vector<Part>{};
    if (node.is<Slice>() && node.size() > 0 && 4 * node.size() <= graph.operand(node, 0).size())
      parts = {node.as<Slice>()};
    parts.resize(node.operands.size());
    for (size_t i = 0; i < parts.size(); ++i) read(node.operands[i], parts[i]);
  }
  return needed;
}

}  // namespace

Graph hoist_slices(Graph graph) {
  if (std::ranges::none_of(graph.nodes, &Node::is<Slice>)) return graph;
  const std::vector<Part> needed = parts_needed(graph);
  const std::vector<bool> constant = graph.constant_nodes();
  std::vector<bool> is_cut(graph.nodes.size());
  return rewrite(graph, [&](Graph& out, Node& node, NodeId old) {
    const std::vector<NodeId>& operands = graph[old].operands;
    if (node.is<Slice>() && is_cut[operands[0]]) return node.operands[0];
    const std::vector<Part> parts = needed[old] ? parts_read(graph, graph[old], *needed[old]) : std::vector<Part>{};
    // Cutting starts at a product. Above that it would only part cheap work from the step that it fuses with.
    const bool starts = (node.is<MatMul>() || node.is<Attention>()) && !constant[old];
    is_cut[old] =
        !parts.empty() && (starts || std::ranges::any_of(operands, [&](NodeId id) -> bool { return is_cut[id]; }));
    if (!is_cut[old]) return out.append(std::move(node));
    for (size_t i = 0; i < parts.size(); ++i) {
      if (parts[i] && !is_cut[operands[i]]) node.operands[i] = out.add(*parts[i], {node.operands[i]});
    }
    node.shape[needed[old]->axis] = needed[old]->count;
    if (node.is<Reshape>()) node.op = Reshape{node.shape};
    return out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
