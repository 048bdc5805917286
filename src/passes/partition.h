#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "graph/group.h"
#include "passes/passes.h"

namespace rabbet::detail {

/// A group, and its place in the whole graph.
struct Piece {
  Group group;
  std::vector<NodeId> nodes;
  std::vector<NodeId> inputs;  ///< For each input of the group, the value or view that it is.
  std::vector<NodeId> outputs;

  bool is_contraction() const { return group.anchor() != nullptr && group.anchor()->role() == Role::contraction; }
};

/// Cuts a graph that has its layouts into groups.
class Partition {
 public:
  /// Values marked in `given` are there before the run, and get no group.
  Partition(const Graph& graph, std::vector<bool> given, const ConcatSlices& slices, const Target& target,
            bool allow_tf32);

  /// How many of a conv's or matmul's nodes, its own included, should stay together.
  using EpilogueLimit = std::function<size_t(const Piece&)>;

  /// The largest groups, in an order that they can run in. What is cut off an epilogue may join the next group.
  std::vector<Piece> fused(const EpilogueLimit& limit) const;
  /// One operation a group.
  std::vector<Piece> unfused() const;

  /// `nodes` are all of a group or a part of one, in order.
  Piece piece_of(std::span<const NodeId> nodes) const;
  /// Consecutive pieces as one, if each but the last feeds a later one. Around a convolution, the views between
  /// them must be reshapes and permutations.
  std::optional<Piece> merged(std::span<const Piece* const> run) const;

 private:
  size_t training_epilogue(const Piece& piece) const;
  std::vector<Piece> pieces(const std::vector<bool>& cut_off, bool fuse) const;

  const Graph& graph_;
  std::vector<bool> given_;
  const ConcatSlices& slices_;
  std::vector<int> uses_;
  Target target_;
  bool allow_tf32_;
  bool trains_;
  std::vector<bool> updates_;        ///< See Graph::update_nodes.
  std::vector<bool> feeds_product_;  ///< Only where it trains.
};

}  // namespace rabbet::detail
