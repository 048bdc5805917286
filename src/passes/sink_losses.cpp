#include <algorithm>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {

Graph sink_losses(const Graph& graph) {
  // Numbers that only other numbers read.
  std::vector<bool> is_final(graph.nodes.size(), true);
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (node.size() != 1) is_final[id] = false;
    for (const NodeId operand : node.operands) is_final[operand] = is_final[operand] && is_final[id];
  }
  std::vector<bool> stays(graph.nodes.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    stays[id] = !(graph[id].is<Reduce>() && is_final[id]) &&
                std::ranges::all_of(graph[id].operands, [&](NodeId operand) -> bool { return stays[operand]; });
  }
  return moved_first(graph, stays);
}

}  // namespace rabbet::detail
