#include <algorithm>
#include <span>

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

/// For each value, whether nothing but a line of products and elementwise work reads it, up to a transposition.
std::vector<bool> transposed_later(const Graph& graph, const std::vector<int>& uses) {
  std::vector<bool> marked(graph.nodes.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (!is_transposition(node) && !(marked[id] && (node.is<Elementwise>() || node.is<MatMul>()))) continue;
    for (const NodeId operand : std::span(node.operands).first(node.is<MatMul>() ? 1 : node.operands.size()))
      marked[operand] = uses[operand] == 1;
  }
  return marked;
}

/// Whether a value comes from a product or a norm of rows, and so will most likely lie row-major.
bool is_made_by_rows(const Graph& out, NodeId id, int depth = 6) {
  const Node& node = out[id];
  if (node.is<Reduce>()) return node.as<Reduce>().axes == Axes{std::ssize(node.shape) - 1};
  return node.is<MatMul>() ||
         (node.is<Elementwise>() && depth > 0 &&
          std::ranges::any_of(node.operands, [&](NodeId operand) { return is_made_by_rows(out, operand, depth - 1); }));
}

/// transpose(x) @ w is transpose(transpose(w) @ x), in which wgmma reads x as it lies. Else no_node.
NodeId turned_product(Graph& out, const Node& node) {
  const Node view = out.operand(node, 0);
  const Shape weights = out.operand(node, 1).shape;
  if (!is_transposition(view) || weights.size() != 2 || view.shape.end()[-2] % 64 != 0 ||
      !is_made_by_rows(out, view.operands[0])) {
    return no_node;
  }
  const NodeId padded = with_whole_vectors(out, out.add(last_two_swapped(2), {node.operands[1]}), node.label);
  const NodeId rows =
      out.add(Slice{1, 0, weights[0]}, {out.add_copy(padded, row_major_strides(out[padded].shape), node.label)});
  return out.add(view.op, {out.add(MatMul{}, {rows, view.operands[0]}, node.label)});
}

class Sinker {
 public:
  Sinker(const Graph& graph, bool turns_products)
      : graph_(graph),
        uses_(graph.use_counts()),
        constant_(graph.constant_nodes()),
        trains_(graph.trains()),
        is_turned_back_(turns_products ? transposed_later(graph, uses_) : std::vector<bool>(graph.nodes.size())) {}

  NodeId operator()(Graph& out, Node& node, NodeId old) {
    // A backward pass's mask would be seen through a view, and so could no longer share this kernel.
    const bool is_masked = trains_ && node.is(Fn::where) && out.operand(node, 0).size() == node.size();
    const bool movable = node.is<Elementwise>() && node.strides.empty() && !constant_[old] && !is_masked;
    const bool may_turn = is_turned_back_[old] && node.is<MatMul>() && is_16bit_float(node.dtype) && !constant_[old] &&
                          constant_[graph_[old].operands[1]];
    NodeId result = may_turn ? turned_product(out, node) : no_node;
    if (result == no_node) result = movable ? sink(out, node) : out.append(std::move(node));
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

  const Graph& graph_;
  std::vector<int> uses_;
  std::vector<bool> constant_;
  bool trains_;
  std::vector<bool> is_turned_back_;
  std::vector<bool> fixed_;  ///< By new node: constant, or with several readers.
};

}  // namespace

Graph sink_views(const Graph& graph, bool turns_products) { return rewrite(graph, Sinker(graph, turns_products)); }

}  // namespace rabbet::detail
