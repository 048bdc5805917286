#pragma once

#include "graph/graph.h"

namespace rabbet::detail {

/// No element of this value, a float that depends on no input, is larger. Infinite if one may be NaN, or if finding out
/// would take long.
double largest_magnitude(const Graph& graph, NodeId constant);

}  // namespace rabbet::detail
