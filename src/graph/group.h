#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"

namespace rabbet::detail {

/// The work of one step: a small graph with no views, whose inputs and outputs are strided tensors in memory.
/// The strides of its inner values mean nothing. No input is empty, and neither is its first output.
///
/// It has one of four forms:
///  - a map: elementwise and fetch nodes of one shape;
///  - a conv or matmul, and then elementwise nodes of its shape;
///  - reductions over the same axes of one shape, and elementwise nodes of that shape or of the reduced one.
///    On a GPU, those over the last axis may also hold gathers of whole rows, such as an embedding before its norm;
///  - one standalone node, with its Picks.
/// Only elementwise nodes and reductions read inner values. Only elementwise nodes, and a pad for its fill value, read
/// literals and host inputs.
///
/// A merged group is several such neighbours, and the views between them. Any of its nodes may read
/// an inner value, and all keep the strides that they would have in memory.
struct Group {
  Graph graph;
  bool allow_tf32 = false;
  bool merged = false;

  const Node& input(size_t i) const { return graph[graph.inputs[i]]; }
  const Node& output(size_t i) const { return graph[graph.outputs[i]]; }
  /// The position of a node among the inputs.
  size_t input_index(NodeId id) const;

  /// The first node that is neither a source, nor elementwise, nor a gather that a reduction holds. It may be null.
  const Node* anchor() const;
  template <class T>
  bool anchored_by() const {
    return anchor() != nullptr && anchor()->is<T>();
  }

  NodeId anchor_id() const { return static_cast<NodeId>(anchor() - graph.nodes.data()); }
  bool has_several_results() const { return anchor() != nullptr && detail::has_several_results(anchor()->op); }
  /// Whether the anchor's second operand is a constant that nothing else in the group reads.
  bool has_packable_weights() const;
  /// Whether it holds an argmin or an argmax.
  bool finds_position() const;
  /// For each node, the most reductions on a path to it: the passes that must be over before it is known.
  std::vector<int> reduction_levels() const;

  /// Inner f16 and bf16 values stay f32, unless that would show: these must be rounded before they are used. They are
  /// casts, outputs, and operands of products, views, comparisons and the like.
  std::vector<bool> rounded_nodes() const;

  /// Equal for groups that one kernel can run.
  std::string key() const;
  /// Equal for groups that differ only in their batch or image sizes, so that one's tuning is a fair guess for another.
  std::string family_key() const;
  /// The elements that it reads and writes, to find the nearest of a family.
  double volume() const;
};

}  // namespace rabbet::detail
