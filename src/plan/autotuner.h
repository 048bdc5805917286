#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "passes/partition.h"
#include "plan/kernel_search.h"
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

/// The best kernel alone is not always the best in a plan: there its weights are cold, and it starts early only if it
/// fits beside the kernel before it. This tries each search's runners-up within the whole plan, and keeps those that
/// make it faster. There is a search for each assignment.
void tune_in_plan(const Graph& graph, std::vector<Assignment>& assignments, const std::vector<KernelSearch*>& searches,
                  const TrialAssembler& assemble, const PlanSettings& settings,
                  const std::function<bool()>& is_out_of_time);

}  // namespace rabbet::detail
