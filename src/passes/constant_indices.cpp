#include "passes/constant_indices.h"

#include <algorithm>
#include <set>

#include "graph/evaluator.h"
#include "graph/host_constant.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// The evaluator recurses, and many gathers may share one formula.
bool is_short_formula(const Graph& graph, NodeId value) {
  constexpr size_t most_nodes = 64;
  std::set<NodeId> pending{value};
  for (size_t count = 0; count < most_nodes && !pending.empty(); ++count) {
    const Node& node = graph[pending.extract(std::prev(pending.end())).value()];
    pending.insert(node.operands.begin(), node.operands.end());
  }
  return pending.empty();
}

bool is_arithmetic(const Node& node) {
  return !is_floating(node.dtype) && (node.is<Literal>() || node.is<Iota>() || node.is<Elementwise>() ||
                                      node.is<Concat>() || node.role() == Role::view);
}

}  // namespace

bool counts_up(const Graph& graph, NodeId indices, int64_t repeats) {
  constexpr int64_t most_indices = 1 << 14;  // with more, one step is lost among the work on that many places
  while (graph[indices].is<Reshape>()) indices = graph[indices].operands[0];
  const Node& node = graph[indices];
  if (node.dtype != DType::i64 || node.size() > most_indices) return false;
  const auto all_match = [&](auto index_at) {
    for (int64_t i = 0; i < node.size(); ++i) {
      if (index_at(i).whole != i / repeats) return false;
    }
    return true;
  };
  if (node.is<Constant>() && is_row_major(node.shape, node.strides)) {
    const HostConstant stored(node);
    return all_match([&](int64_t i) { return stored.at(i); });
  }
  if (!is_short_formula(graph, indices)) return false;
  const Group formula{ancestry(graph, indices)};
  if (!std::ranges::all_of(formula.graph.nodes, is_arithmetic)) return false;
  Evaluator evaluator(formula, {});
  return all_match(
      [&](int64_t i) { return evaluator.at(formula.graph.outputs[0], Evaluator::index_at(i, node.shape)); });
}

}  // namespace rabbet::detail
