#pragma once

#include "graph/graph.h"

namespace rabbet::detail {

/// Whether the i-th of a few i64 indices is i / `repeats`. They must be stored, or be a short formula of no input.
bool counts_up(const Graph& graph, NodeId indices, int64_t repeats);

}  // namespace rabbet::detail
