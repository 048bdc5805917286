#pragma once

#include <map>
#include <vector>

#include "graph/graph.h"
#include "graph/size.h"

namespace rabbet::detail {

/// What a trace knows of its graph at other lengths. The graph itself is that of the example.
struct GraphSizes {
  std::vector<Sizes> shapes;       ///< By node. One that varies is at least 1.
  std::map<NodeId, Size> starts;   ///< Of slices.
  std::map<NodeId, Sizes> values;  ///< Of shape arithmetic: each element, row-major, or one that stands for all.
};

struct SizedGraph : GraphSizes {
  Graph graph;
};

/// The shape of a node's value, from those of the nodes before it. `given` is the shape that a view or an iota was
/// asked for, if its own numbers are only the example's. It guards what the node's shape rule has checked, and pins
/// the sizes that `pad_to_capacity` has no rule for.
Sizes result_sizes(const Node& node, const std::vector<Sizes>& shapes, const Sizes* given);

}  // namespace rabbet::detail
