// Exporters look a padding mask up at every position in turn, spread it over every query before they work on it, and
// join it to a causal mask that hides nothing. Left small, it is one step, and costs attention a few loads a tile.
#include "passes/capacity.h"
#include "passes/constant_indices.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// A bound on i64 positions, such as those of `arange`, that are known not to be negative.
std::optional<double> largest_position(const Graph& out, NodeId id, int depth = 4) {
  const Node& node = out[out.root_of(id)];
  if (node.dtype != DType::i64 || depth == 0) return std::nullopt;
  if (node.is<Iota>()) return static_cast<double>(node.size());
  if (const auto number = out.literal_value(id)) return *number >= 0 ? number : std::nullopt;
  if (!node.is(Fn::add) && !node.is(Fn::multiply)) return std::nullopt;
  const auto a = largest_position(out, node.operands[0], depth - 1);
  const auto b = largest_position(out, node.operands[1], depth - 1);
  if (!a || !b) return std::nullopt;
  const double bound = node.is(Fn::add) ? *a + *b : *a * *b;
  return bound < 0x1p62 ? std::optional(bound) : std::nullopt;
}

NodeId spread(Graph& out, NodeId value, const Shape& shape) {
  return out[value].shape == shape ? value : out.add(Broadcast{shape}, {value});
}

NodeId without_truisms(Graph& out, const Node& node) {
  if (node.is(Fn::greater_equal) && out.literal_value(node.operands[1]) == 0.0 &&
      largest_position(out, node.operands[0]))
    return spread(out, out.add_literal({.whole = 1}, DType::boolean), node.shape);
  for (size_t side = 0; side < 2 && node.is(Fn::logical_and); ++side) {
    if (out.literal_value(node.operands[side]).value_or(0) != 0)
      return spread(out, out.add_cast(node.operands[1 - side], DType::boolean, node.label), node.shape);
  }
  return no_node;
}

/// Does the work before its operands are broadcast, if that leaves far less of it.
NodeId broadcast_last(Graph& out, const Node& node) {
  std::vector<NodeId> operands = node.operands;
  Shape shape;
  for (NodeId& id : operands) {
    while (out[id].is<Broadcast>()) id = out[id].operands[0];
    shape = broadcast_shapes(shape, out[id].shape).value_or(node.shape);
  }
  if (8 * element_count(shape) > node.size()) return no_node;
  return spread(out, out.append({node.op, operands, node.dtype, shape, {}, vector_bytes, node.label}), node.shape);
}

}  // namespace

bool is_shaped_like_a_reshape(const Graph& graph, const Node& gather) {
  const Shape& table = graph.operand(gather, 0).shape;
  const Node& indices = graph.operand(gather, 1);
  if (table[gather.as<Gather>().axis] != indices.size()) return false;
  // The indices must fill the axes that stand for the table's gathered one, and no others.
  int64_t covered = 1;
  for (int64_t axis = gather.as<Gather>().axis; covered != indices.size(); covered *= indices.shape[axis--]) {
    if (axis < 0 || (axis != gather.as<Gather>().axis && table[axis] != 1)) return false;
  }
  return true;
}

Graph shrink_masks(Graph graph) {
  const std::vector<bool> constant = graph.constant_nodes();
  return rewrite(graph, [&](Graph& out, Node& node, NodeId old) {
    if (node.is<Gather>() && constant[graph[old].operands[1]] && is_shaped_like_a_reshape(out, node) &&
        counts_up(out, node.operands[1], 1))
      return out.add_reshape(node.operands[0], node.shape);
    if (node.is<Elementwise>() && node.strides.empty() && node.size() > 0 && !as_hidden_tail(graph, old)) {
      if (const NodeId result = without_truisms(out, node); result != no_node) return result;
      if (const NodeId result = broadcast_last(out, node); result != no_node) return result;
    }
    return out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
