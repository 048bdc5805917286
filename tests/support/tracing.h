// For tests that plan a function themselves, and for a GPU that need not be there.
#pragma once

#include <algorithm>

#include "api/backends.h"
#include "api/composites.h"
#include "api/trace.h"
#include "core/device.h"
#include "rabbet/compile.h"
#include "support/tensors.h"

namespace rabbet::test {

inline const detail::Target h100 = detail::Target::gpu(90);

/// Answers the passes as the GPU's providers do. It keeps attention in a build without those too.
class LikeAGpu : public detail::Provider {
 public:
  bool keeps(const detail::Op& op, std::span<const TensorSpec> operands, const detail::Target& target) const override {
    const auto fits = [](const TensorSpec& one) {
      return detail::is_16bit_float(one.dtype) && one.shape.back() % 8 == 0 && one.shape.back() <= 128;
    };
    return std::holds_alternative<detail::Attention>(op) && target.has_mma_sync &&
           std::ranges::all_of(operands.first(3), fits);
  }
  bool takes_strided(const detail::Graph& graph, const detail::Node& conv,
                     const detail::Target& target) const override {
    const auto takes = [&](const Provider* real) { return real->takes_strided(graph, conv, target); };
    return std::ranges::any_of(detail::providers_for(DeviceKind::cuda), takes);
  }
};

inline detail::Graph traced(const Function::Body& body, const Tensors& arguments, detail::DeviceImpl& device) {
  detail::Trace trace(device);
  Tensors inputs;
  for (const Tensor& argument : arguments) inputs.push_back(trace.input(detail::impl_of(argument)));
  return trace.finish(body(inputs)).graph;
}

}  // namespace rabbet::test
