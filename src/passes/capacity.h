// Turns a trace into one graph for all lengths up to a capacity.
//
// Each value takes its shape at the capacity. Its front is the true value, and its tail may hold anything, NaN
// included. What mixes an axis hides that tail first, by selecting.
#pragma once

#include <vector>

#include "graph/sized_graph.h"

namespace rabbet::detail {

/// A result that is an argument with more rows, as a KV cache is.
struct CacheLink {
  size_t argument = 0;
  size_t result = 0;
  int64_t axis = 0;
};

std::vector<CacheLink> find_caches(const SizedGraph& traced);

struct PaddedGraph {
  /// It takes the arguments and then the `lengths`, one i64 each. A cache has its result's shape, and is appended to.
  Graph graph;
  Sizes lengths;  ///< None may be larger in magnitude than it is at the capacity.
};

/// `capacity` comes from Symbols::evaluate.
PaddedGraph pad_to_capacity(const SizedGraph& traced, std::span<const CacheLink> caches,
                            std::span<const int64_t> capacity);

/// where(position along `axis` < count, value, fill).
struct HiddenTail {
  NodeId value;
  NodeId count;  ///< A length.
  int64_t axis;  ///< From the end, so negative.
  double fill;
};

std::optional<HiddenTail> as_hidden_tail(const Graph& graph, NodeId id);

}  // namespace rabbet::detail
