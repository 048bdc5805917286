// The rewrites between a traced graph and its groups, in the order that `optimize` runs them. None computes a value:
// what depends on constants alone stays in the graph as an expression.
#pragma once

#include <optional>
#include <vector>

#include "core/device.h"
#include "graph/graph.h"
#include "rabbet/options.h"

namespace rabbet::detail {

/// Memory of the caller's that an output must be written to.
struct Destination {
  Strides strides;
  int alignment = vector_bytes;
};

/// Runs them all. `destinations` is empty, or has one entry an output.
Graph optimize(Graph graph, const Target& target, const CompileOptions& options,
               const std::vector<Destination>& destinations);

/// Merges repeated work, and removes what does nothing. Afterwards no operation reads an empty tensor.
Graph simplify(const Graph& graph);

/// Folds constant scales into the weights before them and constant shifts into one bias, which absorbs batch norm.
Graph fold_scales(const Graph& graph);

/// Pads the input channels of narrow convolutions with zeros, to a count that tensor cores can load.
Graph pad_channels(const Graph& graph, Precision precision);

/// Stores f32 weights, and the activations that come from them, as `narrow`, except under the labels in `kept`.
Graph lower_precision(const Graph& graph, DType narrow, const std::vector<std::string>& kept);

/// Gives each scatter the sorted order of its indices.
Graph sort_scatters(const Graph& graph);

/// Moves reshapes and permutations below elementwise work, so that it can fuse with what they stood between.
Graph sink_views(const Graph& graph);

/// Gives every value strides, and adds a copy wherever a reader needs others. Each output ends up as the whole of a
/// computed value of its own.
Graph assign_layouts(const Graph& graph, const Target& target, Precision precision,
                     const std::vector<Destination>& destinations);

}  // namespace rabbet::detail
