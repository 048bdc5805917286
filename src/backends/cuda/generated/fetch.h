#pragma once

#include "backends/cuda/codegen/writer.h"

namespace rabbet::detail::cuda {

/// Declares a node of fetch.cuh as a parameter, and returns the call that gives a tile of its values.
/// `order` lists the node's axes as the kernel walks them, with the tile's `lanes` along the last.
std::string write_fetch(Writer& writer, const Graph& graph, NodeId id, const Axes& order, int64_t lanes);

/// Whether an element costs so much that a thread should take only one, unless it can load vectors along `axis`.
bool wants_one_lane(const Node& node, int64_t axis);

}  // namespace rabbet::detail::cuda
