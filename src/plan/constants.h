#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan/settings.h"

namespace rabbet::detail {

/// A value in memory: its buffer, and the offset in bytes of its first element.
struct Stored {
  BufferPtr buffer;
  int64_t offset = 0;
  size_t bytes = 0;
};

/// Brings a graph's constants to the device, and computes those that derive from them. Results are pooled by source,
/// expression and packing: all plans share them, and each goes with the last plan that uses it.
class Constants {
 public:
  Constants(const Graph& graph, const std::vector<bool>& is_constant, const PlanSettings& settings);

  /// `root` is not a view.
  Stored value(NodeId root) const;
  /// `inputs` are a step's. By node, `offsets` are the bytes from the first element of its root.
  Stored packed(const Packing& packing, std::span<const NodeId> inputs, std::span<const int64_t> offsets) const;

 private:
  void store_milestones(const std::vector<bool>& is_constant);
  BufferPtr derive(NodeId root) const;

  const Graph& graph_;
  const PlanSettings& settings_;
  std::vector<std::string> expressions_;  ///< For each constant node, a digest of all that it comes from.
  std::optional<Graph> shortened_;        ///< The graph with its milestones as sources, if it has any.
};

}  // namespace rabbet::detail
