// The best kernel alone is not always the best in a chain: there its weights are cold, and it starts early only if it
// fits beside the kernel before it.
#pragma once

#include <functional>
#include <vector>

#include "plan/contest.h"
#include "plan/tuner.h"

namespace rabbet::detail {

/// Tries each contest's finalists within the whole plan, and keeps those that make it faster. There is a contest for
/// each assignment.
void tune_in_chain(const Graph& graph, std::vector<Assignment>& assignments, const std::vector<Contest*>& contests,
                   const TrialAssembler& assemble, const PlanSettings& settings,
                   const std::function<bool()>& is_out_of_time);

}  // namespace rabbet::detail
