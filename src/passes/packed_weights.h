// Restates a constant expression that dequantises integers as the operands of a BlockFormat.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"

namespace rabbet::detail {

/// Constant expressions. A block is a power of two, from 16 on. Zeros are u8 or floats, or no_node for the default.
struct PackedWeights {
  BlockFormat format;
  NodeId codes = no_node;
  NodeId scales = no_node;
  NodeId zeros = no_node;

  std::vector<NodeId> operands() const {
    return zeros == no_node ? std::vector{codes, scales} : std::vector{codes, scales, zeros};
  }
};

/// For a constant [k, n], whose transpose the result holds. It may leave unused nodes in the graph.
std::optional<PackedWeights> packed_weights(Graph& graph, NodeId matrix);

/// The value under any casts between floats of at least 16 bits.
NodeId before_float_casts(const Graph& graph, NodeId value);

}  // namespace rabbet::detail
