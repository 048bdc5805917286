// Normalisations. Scales and statistics may be wider than the data; the result is not.
#include "formats/onnx/registry.h"
#include "rabbet/elementwise.h"
#include "rabbet/nn.h"
#include "rabbet/reductions.h"
#include "rabbet/views.h"

namespace rabbet::detail::onnx {
namespace {

NormOptions norm_options(Call& call, const Tensor& bias) {
  return {.scale = call.input(1), .bias = bias, .epsilon = call.real("epsilon", 1e-5F)};
}

Outputs trace_batch_norm(Call& call) {
  call.ignore("momentum");
  call.only("spatial", 1);
  call.only("training_mode", 0);
  const Tensor& x = call.input(0);
  return cast(batch_norm(x, call.input(3), call.input(4), norm_options(call, call.input(2))), x.dtype());
}

Outputs trace_instance_norm(Call& call) {
  const Tensor& x = call.input(0);
  return group_norm(x, x.dim(1), norm_options(call, call.input(2)));
}

Outputs trace_group_norm(Call& call) {
  call.only("stash_type", 1);
  const Tensor& x = call.input(0);
  const auto groups = call.require<std::int64_t>("num_groups");
  NormOptions options = norm_options(call, call.input(2));
  // Until opset 21, scale and bias held one value a group.
  if (call.opset() < 21 && groups > 0) {
    for (Tensor* values : {&options.scale, &options.bias}) {
      *values = reshape(broadcast_to(unsqueeze(*values, 1), {groups, x.dim(1) / groups}), {-1});
    }
  }
  return group_norm(x, groups, options);
}

Outputs trace_layer_norm(Call& call) {
  call.only("stash_type", 1);
  const Tensor& x = call.input(0);
  const std::int64_t first_axis = normal_axis(call.integer("axis", -1), x.rank());
  const NormOptions options = norm_options(call, call.optional_input(2));
  const Tensor y = cast(layer_norm(x, options, first_axis), x.dtype());
  if (!call.wants_output(1) && !call.wants_output(2)) return y;

  const Tensor wide = cast(x, DType::f32);
  const Axes axes = axis_range(first_axis, x.rank());
  return std::vector{y, mean(wide, axes, {.keep_dims = true}),
                     rsqrt(variance(wide, axes, {.keep_dims = true}) + options.epsilon)};
}

/// This one alone takes the scale's type.
Outputs trace_rms_norm(Call& call) {
  call.only("stash_type", 1);
  return cast(rms_norm(call.input(0), norm_options(call, {}), call.integer("axis", -1)), call.input(1).dtype());
}

constexpr Operator table[] = {
    {"BatchNormalization", 7, trace_batch_norm},       {"GroupNormalization", 18, trace_group_norm},
    {"InstanceNormalization", 7, trace_instance_norm}, {"LayerNormalization", 17, trace_layer_norm},
    {"RMSNormalization", 23, trace_rms_norm},
};

}  // namespace

Operators norm_operators() { return table; }

}  // namespace rabbet::detail::onnx
