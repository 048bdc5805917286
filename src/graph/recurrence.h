#pragma once

#include "graph/group.h"

namespace rabbet::detail {

/// Those of a Recurrence node.
struct RecurrenceSizes {
  RecurrenceSizes(const Graph& graph, const Node& node)
      : steps(graph.operand(node, 0).shape[0]),
        batch(node.shape[1]),
        directions(node.shape[2]),
        gates(graph.operand(node, 0).shape[3]),
        size(node.shape[3]),
        states(graph.operand(node, 2).shape[0]) {}
  explicit RecurrenceSizes(const Group& group) : RecurrenceSizes(group.graph, *group.anchor()) {}

  int64_t step_multiplications() const { return batch * directions * gates * size * size; }

  int64_t steps;
  int64_t batch;
  int64_t directions;
  int64_t gates;
  int64_t size;
  int64_t states;
};

}  // namespace rabbet::detail
