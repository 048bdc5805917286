// From a graph to a plan.
#pragma once

#include <memory>

#include "plan/plan.h"
#include "plan/settings.h"

namespace rabbet::detail {

std::shared_ptr<const Plan> build_plan(Graph graph, const PlanSettings& settings);

/// The same, for a graph that has been through the passes.
std::shared_ptr<const Plan> assemble_plan(const Graph& graph, const PlanSettings& settings);

/// The passes, the groups and the memory plan for `settings.target`, with no device.
Explanation predict_plan(Graph graph, const PlanSettings& settings);

/// The operations and the bytes of a step, for its roofline.
Work work_of(const Group& group);

}  // namespace rabbet::detail
