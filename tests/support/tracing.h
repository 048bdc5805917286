// For tests that plan a function themselves, and for a GPU that need not be there.
#pragma once

#include "api/trace.h"
#include "core/device.h"
#include "rabbet/compile.h"
#include "support/tensors.h"

namespace rabbet::test {

constexpr detail::Target h100{DeviceKind::cuda, 90, 132};

inline detail::Graph traced(const Function::Body& body, const Tensors& arguments, detail::DeviceImpl& device) {
  detail::Trace trace(device);
  Tensors inputs;
  for (const Tensor& argument : arguments) inputs.push_back(trace.input(detail::impl_of(argument)));
  return trace.finish(body(inputs)).graph;
}

}  // namespace rabbet::test
