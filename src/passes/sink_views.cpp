#include <algorithm>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// The views that work has crossed pile up below it, and all later work would cross them again.
constexpr int most_crossed = 8;

/// The value that would broadcast against the view's operand as `other` does against the view, or no_node.
NodeId seen_from_above(Graph& out, NodeId other, const Node& view) {
  if (out[other].shape.empty()) return other;
  if (!view.is<Permute>()) return reshape_broadcast(out, other, view.shape, out.operand(view, 0).shape);
  Shape aligned = out[other].shape;
  aligned.insert(aligned.begin(), view.shape.size() - aligned.size(), 1);
  return out.add(Permute{inverse_order(view.as<Permute>().order)}, {out.add_reshape(other, aligned)});
}

class Sinker {
 public:
  explicit Sinker(const Graph& graph) : uses_(graph.use_counts()), constant_(graph.constant_nodes()) {}

  NodeId operator()(Graph& out, Node& node, NodeId old) {
    const bool movable = node.is<Elementwise>() && node.strides.empty() && !constant_[old];
    const NodeId result = movable ? sink(out, node) : out.append(std::move(node));
    fixed_.resize(out.nodes.size());
    fixed_[result] = uses_[old] > 1 || constant_[old];
    return result;
  }

 private:
  /// Whether a value is a computed one under views, and nothing else reads any of them.
  bool is_worth_crossing(const Graph& out, NodeId id) const {
    const NodeId top = id;
    for (int views = 1; out[id].is<Reshape>() || out[id].is<Permute>(); id = out[id].operands[0]) {
      if (fixed_[id] || views++ > most_crossed) return false;
    }
    const Role role = out[id].role();
    return id != top && !fixed_[id] && role != Role::source && role != Role::view && role < Role::standalone;
  }

  NodeId sink(Graph& out, Node node) {
    const auto chosen = std::ranges::find_if(
        node.operands, [&](NodeId id) { return out[id].shape == node.shape && is_worth_crossing(out, id); });
    if (chosen == node.operands.end()) return out.append(std::move(node));
    const auto position = chosen - node.operands.begin();

    std::vector<Op> crossed;
    while (out.operand(node, position).role() == Role::view) {
      const Node view = out.operand(node, position);
      std::vector<NodeId> above = node.operands;
      for (NodeId& id : above) id = id == node.operands[position] ? view.operands[0] : seen_from_above(out, id, view);
      if (contains(above, no_node)) break;
      node.operands = above;
      node.shape = out.operand(view, 0).shape;
      crossed.push_back(view.op);
    }
    NodeId result = out.append(std::move(node));
    for (; !crossed.empty(); crossed.pop_back()) result = out.add(crossed.back(), {result});
    return result;
  }

  std::vector<int> uses_;
  std::vector<bool> constant_;
  std::vector<bool> fixed_;  ///< By new node: constant, or with several readers.
};

}  // namespace

Graph sink_views(Graph graph) {
  const Rule rule = Sinker(graph);
  return rewrite(std::move(graph), rule);
}

}  // namespace rabbet::detail
