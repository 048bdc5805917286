#pragma once

#include <optional>
#include <set>
#include <string>

#include "backends/cuda/codegen/writer.h"

namespace rabbet::detail::cuda {

/// The end of a merged group, where it is a layer norm over an image's channels, or the like: a permutation, and then
/// sums over the channels and elementwise work, whose other operands vary only from channel to channel.
class ChannelNorm {
 public:
  static std::optional<ChannelNorm> of(const Group& group);

  /// The image before the permutation.
  NodeId source() const { return (*graph_)[permuted_].operands[0]; }
  /// The result's, over the source's axes.
  Strides result_strides() const;

  /// Declares its parameters, and a lambda that takes a PixelReducer whose threads load `copy_width` channels at once.
  /// The immediates must be defined already. Returns the name.
  std::string write(Writer& writer, int64_t copy_width) const;

 private:
  ChannelNorm(const Graph& graph, NodeId permuted);

  bool can_compute(NodeId id) const;
  bool is_one_a_pixel(NodeId id) const;
  Strides strides_of(NodeId id) const;
  /// The permutation, the work after it, and that work's other operands.
  std::set<NodeId> all_nodes() const;
  /// A loop over a thread's channels, which computes what leads to `id` and ends with the statement.
  void write_pass(Writer& writer, NodeId id, const std::string& statement) const;

  const Graph* graph_;
  NodeId permuted_;
  NodeId result_;
  int64_t channel_axis_;
};

}  // namespace rabbet::detail::cuda
