#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "passes/partition.h"
#include "plan/plan.h"
#include "plan/settings.h"

namespace rabbet::detail {

struct Assignment {
  Piece piece;
  std::shared_ptr<const Kernel> kernel;  ///< Null in a prediction.
  Step step;                             ///< With its id, decision and candidates.
};

/// Makes a plan from assignments that are only being tried.
using TrialAssembler = std::function<std::unique_ptr<Plan>(const std::vector<Assignment>&)>;

/// Forms the groups of a graph and finds a kernel for each. It splits those that nobody takes or that run faster in
/// parts, and merges those that run faster as one.
std::vector<Assignment> assign_kernels(const Graph& graph, const Partition& partition, const PlanSettings& settings,
                                       const TrialAssembler& assemble);

}  // namespace rabbet::detail
