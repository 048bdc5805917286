#pragma once

#include <optional>

#include "graph/graph.h"

namespace rabbet::detail::cuda {

/// A layer norm or an RMS norm over the last axis, however it is spelled.
struct RowNorm {
  /// The one that gives `result`, under any reshapes that keep its rows.
  static std::optional<RowNorm> of(const Graph& graph, NodeId result);

  NodeId source = no_node;
  /// Constant, dense and aligned vectors; or no_node.
  NodeId gain = no_node;
  NodeId shift = no_node;
  bool centres = false;
  double epsilon = 0;
};

}  // namespace rabbet::detail::cuda
