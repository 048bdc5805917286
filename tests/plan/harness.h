// Plans built from providers of a test's own choosing.
#pragma once

#include "api/call.h"
#include "api/trace.h"
#include "backends/cpu/cpu.h"
#include "plan/builder.h"
#include "support/support.h"

namespace rabbet::test {

using Tensors = std::vector<Tensor>;

inline std::shared_ptr<const detail::Plan> plan_of(const Function::Body& body, const Tensors& arguments,
                                                   const detail::PlanSettings& settings) {
  detail::Graph graph;
  {
    detail::Trace trace(*settings.device);
    Tensors inputs;
    for (const Tensor& argument : arguments) inputs.push_back(trace.input(detail::impl_of(argument)));
    graph = trace.finish(body(inputs)).graph;
  }
  return detail::build_plan(std::move(graph), settings);
}

/// Each step's operations, as in "conv+add+relu, sum".
inline std::string steps_of(const Explanation& explanation) {
  std::vector<std::string> steps;
  for (const Step& step : explanation.steps) steps.push_back(detail::join(step.operations, "+"));
  return detail::join(steps, ", ");
}

}  // namespace rabbet::test
