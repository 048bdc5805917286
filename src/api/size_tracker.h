#pragma once

#include <optional>
#include <vector>

#include "api/small_constants.h"
#include "graph/sized_graph.h"

namespace rabbet::detail {

/// The numbers of a view or an iota, where its own are only the example's.
struct GivenSizes {
  Sizes shape;
  std::optional<Size> start;
};

/// Follows lengths through a growing graph: through its shapes, and through the arithmetic that is done on them.
class SizeTracker {
 public:
  SizeTracker(const Graph& graph, SmallConstants& constants) : graph_(graph), constants_(constants) {}

  /// Takes in the nodes that were added since the last call. `given` is for the last of them.
  void catch_up(const GivenSizes* given = nullptr);
  void set_values(NodeId id, Sizes values);
  /// Null unless it is shape arithmetic.
  const Sizes* values_of(NodeId id) const;
  /// Pins all that a value depends on, since it is about to be read.
  void pin(NodeId value);

  const GraphSizes& sizes() const { return sizes_; }

 private:
  /// Those of shape arithmetic, or of a small constant of integers.
  std::optional<Sizes> known(NodeId id);
  std::optional<Sizes> follow(NodeId id);
  std::optional<Sizes> moved(const Node& node, const std::vector<Sizes>& operands) const;
  std::optional<Sizes> mapped(const Node& node, const std::vector<Sizes>& operands) const;
  std::optional<Sizes> reduced(const Node& node, const Sizes& operand) const;

  const Graph& graph_;
  SmallConstants& constants_;
  GraphSizes sizes_;
  std::vector<bool> is_plain_;  ///< Constant, with nothing behind it that varies.
};

}  // namespace rabbet::detail
