// Plans built from providers of a test's own choosing.
#pragma once

#include "api/call.h"
#include "backends/cpu/cpu.h"
#include "plan/builder.h"
#include "support/support.h"
#include "support/tracing.h"

namespace rabbet::test {

inline std::shared_ptr<const detail::Plan> plan_of(const Function::Body& body, const Tensors& arguments,
                                                   detail::PlanSettings settings) {
  settings.decompose = detail::decompose;
  return detail::build_plan(traced(body, arguments, *settings.device), settings);
}

/// Each step's operations, as in "conv+add+relu, sum".
inline std::string steps_of(const Explanation& explanation) {
  std::vector<std::string> steps;
  for (const Step& step : explanation.steps) steps.push_back(detail::join(step.operations, "+"));
  return detail::join(steps, ", ");
}

}  // namespace rabbet::test
