#pragma once

#include <functional>

#include "graph/graph.h"

namespace rabbet::detail {

/// Adds to `out` whatever replaces one node, and returns the replacement. `node` is a copy whose operands already name
/// their own replacements, so `out.append(node)` keeps it. `old` is its place in the graph being read.
using Rule = std::function<NodeId(Graph& out, Node& node, NodeId old)>;

/// Rebuilds a graph node by node, and drops what its outputs no longer need.
Graph rewrite(Graph graph, const Rule& rule);
/// The same, but every id that the rule returned stays valid.
Graph rewrite_unpruned(Graph graph, const Rule& rule);

/// Keeps the inputs, and what the outputs depend on.
Graph pruned(Graph graph);

/// The same graph with these nodes first, so that any of them can be named from anywhere. They read no others.
Graph moved_first(const Graph& graph, const std::vector<bool>& chosen);

/// A graph of just what one value depends on, with that value as its output. The cost is that of the result.
Graph ancestry(const Graph& graph, NodeId value);

/// Zeros after an axis, up to this size.
NodeId padded_to(Graph& out, NodeId value, size_t axis, int64_t size, const std::string& label);
/// The same for the last axis, up to a multiple of 8, which is what tensor cores load at a time.
NodeId with_whole_vectors(Graph& out, NodeId rows, const std::string& label);

Permute last_two_swapped(size_t rank);
bool is_transposition(const Node& node);

/// For a value that broadcasts to `from`: the reshape of it that broadcasts to `to` with the same elements in the same
/// order, or no_node if there is none.
NodeId reshape_broadcast(Graph& graph, NodeId value, const Shape& from, Shape to);

}  // namespace rabbet::detail
