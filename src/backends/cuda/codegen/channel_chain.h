#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/codegen/writer.h"

namespace rabbet::detail::cuda {

/// Elementwise work on one tensor, whose other operands vary only from channel to channel. It may be empty.
struct ChannelChain {
  /// All the elementwise work that leads to `result`.
  static std::optional<ChannelChain> of(const Graph& graph, NodeId result, size_t channel_axis);

  /// Neighbouring channels, as a kernel holds them.
  struct Vector {
    DType dtype;
    int64_t count;
    bool operator==(const Vector&) const = default;
  };

  /// Declares its parameters, and a lambda whose further elements are zero. Returns the name.
  ///   Array<to> name(Array<from> values, int first_channel)
  std::string write(Writer& writer, const Graph& graph, Vector from, Vector to) const;

  NodeId source = no_node;
  NodeId result = no_node;
  size_t channel_axis = 1;
  std::vector<NodeId> nodes;
};

}  // namespace rabbet::detail::cuda
