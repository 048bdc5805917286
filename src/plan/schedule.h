// The order of a plan's steps, and which of them may run side by side.
#pragma once

#include <map>
#include <vector>

#include "plan/autotuner.h"

namespace rabbet::detail {

/// In a CUDA graph, the steps of a lane run in order, and those of different lanes wait only for what they need.
enum class Lane : std::uint8_t {
  main,    ///< The critical path.
  feeder,  ///< What that will need soon, such as the casts of weights.
  side,    ///< These two take the rest, such as the gradients of weights and their updates.
  other_side,
  collective,  ///< Which may wait long for other ranks.
};
constexpr size_t lane_count = 5;

struct Schedule {
  std::vector<const Assignment*> steps;
  std::vector<Lane> lanes;  ///< By step.
  /// The values that are written straight over the inputs that they update, by their positions. Their copies are gone.
  std::map<NodeId, size_t> in_place;
};

/// Only a graph that trains is reordered, and gets lanes.
Schedule schedule_steps(const Graph& graph, const ConcatSlices& slices, const std::vector<Assignment>& assignments,
                        const PlanSettings& settings);

bool is_collective(const Assignment& step);
/// Whether a step's output has the size and the layout of an input that it reads only once.
bool can_take_over(const Graph& graph, const Piece& piece, size_t input, NodeId output);

}  // namespace rabbet::detail
