#pragma once

#include <set>

#include "graph/graph.h"

namespace rabbet::detail::cuda {

/// `id` and the nodes that lead to it, less the immediates, which a kernel defines once for all its work.
/// The walk goes on to a node's operands only where `goes_through(node)`.
template <class Predicate>
std::set<NodeId> leading_to(const Graph& graph, NodeId id, Predicate goes_through) {
  std::set<NodeId> nodes{id};
  for (; id >= 0; --id) {
    if (nodes.contains(id) && goes_through(id)) nodes.insert(graph[id].operands.begin(), graph[id].operands.end());
  }
  std::erase_if(nodes, [&](NodeId node) { return graph[node].is_immediate(); });
  return nodes;
}

/// Through elementwise nodes, apart from `stop_at`.
inline std::set<NodeId> elementwise_leading_to(const Graph& graph, NodeId id, NodeId stop_at = no_node) {
  return leading_to(graph, id, [&](NodeId node) { return node != stop_at && graph[node].is<Elementwise>(); });
}

}  // namespace rabbet::detail::cuda
