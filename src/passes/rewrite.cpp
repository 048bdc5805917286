#include "passes/rewrite.h"

#include <map>

namespace rabbet::detail {

Graph rewrite(Graph graph, const Rule& rule) { return pruned(rewrite_unpruned(std::move(graph), rule)); }

Graph rewrite_unpruned(Graph graph, const Rule& rule) {
  Graph out;
  out.nodes.reserve(graph.nodes.size() * 9 / 8);  // most rules add a few, and growing moves every node
  std::vector<NodeId> replacement(graph.nodes.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    Node& node = graph[id];
    for (NodeId& operand : node.operands) operand = replacement[operand];
    replacement[id] = rule(out, node, id);
  }
  for (const NodeId output : graph.outputs) out.outputs.push_back(replacement[output]);
  return out;
}

Graph pruned(Graph graph) {
  std::vector<bool> live(graph.nodes.size());
  for (const NodeId id : graph.inputs) live[id] = true;
  for (const NodeId id : graph.outputs) live[id] = true;
  for (NodeId id = graph.size(); id-- > 0;) {
    if (!live[id]) continue;
    for (const NodeId operand : graph[id].operands) live[operand] = true;
  }
  if (!contains(live, false)) return graph;
  std::vector<NodeId> place(graph.nodes.size());
  NodeId kept = 0;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!live[id]) continue;
    for (NodeId& operand : graph[id].operands) operand = place[operand];
    if (kept != id) graph[kept] = std::move(graph[id]);
    place[id] = kept++;
  }
  graph.nodes.resize(kept);
  for (NodeId& input : graph.inputs) input = place[input];
  for (NodeId& output : graph.outputs) output = place[output];
  return graph;
}

Graph moved_first(const Graph& graph, const std::vector<bool>& chosen) {
  Graph out;
  std::vector<NodeId> place(graph.nodes.size());
  for (const bool wanted : {true, false}) {
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (chosen[id] != wanted) continue;
      Node node = graph[id];
      for (NodeId& operand : node.operands) operand = place[operand];
      place[id] = out.append(std::move(node));
    }
  }
  for (const NodeId output : graph.outputs) out.outputs.push_back(place[output]);
  return out;
}

Graph ancestry(const Graph& graph, NodeId value) {
  std::map<NodeId, NodeId> place;
  for (std::vector<NodeId> stack{value}; !stack.empty();) {
    const NodeId id = stack.back();
    stack.pop_back();
    if (place.emplace(id, no_node).second)
      stack.insert(stack.end(), graph[id].operands.begin(), graph[id].operands.end());
  }
  Graph out;
  for (auto& [id, copy] : place) {
    Node node = graph[id];
    for (NodeId& operand : node.operands) operand = place.at(operand);
    copy = out.append(std::move(node));
  }
  out.outputs = {place.at(value)};
  return out;
}

NodeId padded_to(Graph& out, NodeId value, size_t axis, int64_t size, const std::string& label) {
  const Shape shape = out[value].shape;
  Pad pad{Shape(shape.size()), Shape(shape.size())};
  pad.after[axis] = size - shape[axis];
  return pad.after[axis] > 0 ? out.add(pad, {value, out.add_literal({}, out[value].dtype)}, label) : value;
}

NodeId with_whole_vectors(Graph& out, NodeId rows, const std::string& label) {
  return padded_to(out, rows, out[rows].shape.size() - 1, round_up(out[rows].shape.back(), 8), label);
}

Permute last_two_swapped(size_t rank) {
  Axes order = row_major_order(rank);
  std::swap(order[rank - 2], order[rank - 1]);
  return {order};
}

bool is_transposition(const Node& node) {
  return node.is<Permute>() && node.shape.size() >= 2 &&
         node.as<Permute>().order == last_two_swapped(node.shape.size()).order;
}

NodeId reshape_broadcast(Graph& graph, NodeId value, const Shape& from, Shape to) {
  const Shape& own = graph[value].shape;
  const auto strides = reshape_strides(from, broadcast_strides(own, row_major_strides(own), from.size()), to);
  if (!strides) return no_node;
  for (size_t axis = 0; axis < to.size(); ++axis) {
    if ((*strides)[axis] == 0) to[axis] = 1;
  }
  return graph.add_reshape(value, to);
}

}  // namespace rabbet::detail
