// A classifier reads one token of its last layer, and a decoder the last one's logits. No other row is needed.
#include <algorithm>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// A slice or, if it has a `place`, the one position that this length names.
struct Cut : Slice {
  NodeId place = no_node;
};

/// The part of a value that is read, or nothing for all of it.
using Part = std::optional<Cut>;

Part as_cut(const Graph& graph, const Node& node) {
  if (node.is<Slice>()) return Cut{node.as<Slice>()};
  if (!node.is<Gather>()) return std::nullopt;
  const NodeId place = graph.root_of(node.operands[1]);
  const bool is_length = graph[place].is<Input>() && graph[place].as<Input>().settled;
  if (!is_length || graph.operand(node, 1).size() != 1) return std::nullopt;
  return Cut{{node.as<Gather>().axis, 0, 1}, place};
}

/// Lengths come first in a graph, so they keep their ids.
NodeId add_cut(Graph& out, NodeId value, const Cut& cut) {
  if (cut.place == no_node) return out.add(static_cast<const Slice&>(cut), {value});
  return out.add(Gather{cut.axis}, {value, out.add_reshape(cut.place, Shape(out[value].shape.size(), 1))});
}

std::optional<int64_t> axis_before_reshape(const Shape& before, const Shape& after, int64_t axis) {
  const int64_t outer = element_count(std::span(after).first(axis));
  for (int64_t i = 0; i < std::ssize(before); ++i) {
    if (before[i] == after[axis] && element_count(std::span(before).first(i)) == outer) return i;
  }
  return std::nullopt;
}

/// What a node reads of each operand for a part of its result. Empty if it cannot be computed in parts.
std::vector<Part> parts_read(const Graph& graph, const Node& node, const Cut& part) {
  const auto along = [&](int64_t axis) { return Part(Cut{{axis, part.start, part.count, part.step}, part.place}); };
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
    const bool agrees = !is_read[id] || (part && needed[id] && part->fields() == needed[id]->fields() &&
                                         part->place == needed[id]->place);
    needed[id] = agrees ? part : std::nullopt;
    is_read[id] = true;
  };
  for (const NodeId output : graph.outputs) read(output, std::nullopt);
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    std::vector<Part> parts = needed[id] ? parts_read(graph, node, *needed[id]) : std::vector<Part>{};
    if (const Part cut = as_cut(graph, node);
        cut && node.size() > 0 && 4 * node.size() <= graph.operand(node, 0).size())
      parts = {cut};
    parts.resize(node.operands.size());
    for (size_t i = 0; i < parts.size(); ++i) read(node.operands[i], parts[i]);
  }
  return needed;
}

}  // namespace

Graph hoist_slices(Graph graph) {
  if (std::ranges::none_of(graph.nodes, [&](const Node& node) { return as_cut(graph, node).has_value(); }))
    return graph;
  const std::vector<Part> needed = parts_needed(graph);
  const std::vector<bool> constant = graph.constant_nodes();
  std::vector<bool> is_cut(graph.nodes.size());
  return rewrite(graph, [&](Graph& out, Node& node, NodeId old) {
    const std::vector<NodeId>& operands = graph[old].operands;
    if (as_cut(graph, graph[old]) && is_cut[operands[0]]) return node.operands[0];
    const std::vector<Part> parts = needed[old] ? parts_read(graph, graph[old], *needed[old]) : std::vector<Part>{};
    // Cutting starts at a product. Above that it would only part cheap work from the step that it fuses with.
    const bool starts = (node.is<MatMul>() || node.is<Attention>()) && !constant[old];
    is_cut[old] =
        !parts.empty() && (starts || std::ranges::any_of(operands, [&](NodeId id) -> bool { return is_cut[id]; }));
    if (!is_cut[old]) return out.append(std::move(node));
    for (size_t i = 0; i < parts.size(); ++i) {
      if (parts[i] && !is_cut[operands[i]]) node.operands[i] = add_cut(out, node.operands[i], *parts[i]);
    }
    node.shape[needed[old]->axis] = needed[old]->count;
    if (node.is<Reshape>()) node.op = Reshape{node.shape};
    return out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
