// Normalisations. Scales and statistics may be wider than the data; the result is not.
#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {
namespace {

NormOptions norm_options(Call& call, const Tensor& bias) {
  return {.scale = call.input(1), .bias = bias, .epsilon = call.real("epsilon", 1e-5F)};
}

/// Statistics are never less than f32, so only a wish for f64 changes anything.
Tensor stashed_input(Call& call) {
  return type_attribute(call, "stash_type", DType::f32) == DType::f64 ? cast(call.input(0), DType::f64) : call.input(0);
}

/// Normalises by the batch's own statistics, and blends those into the stored ones.
Outputs train_batch_norm(Call& call, double momentum) {
  const Tensor& x = call.input(0);
  const Axes others = joined({0}, axis_range(2, x.rank()));
  const Tensor centre = mean(to_compute(x), others);
  const Tensor spread = variance(to_compute(x), others);
  const auto blend = [&](const Tensor& old, const Tensor& now) {
    return cast(old * momentum + now * (1 - momentum), old.dtype());
  };
  return std::vector{batch_norm(x, centre, spread, norm_options(call, call.input(2))), blend(call.input(3), centre),
                     blend(call.input(4), spread)};
}

Outputs trace_batch_norm(Call& call) {
  const double momentum = call.real("momentum", 0.9F);
  const bool per_channel = call.flag("spatial", true);
  if (call.flag("training_mode")) return train_batch_norm(call, momentum);
  const Tensor& x = call.input(0);
  NormOptions options = norm_options(call, call.input(2));
  if (per_channel && x.rank() > 1) return batch_norm(x, call.input(3), call.input(4), options);

  // Each value of an item has statistics of its own.
  const auto list = [](const Tensor& values) { return reshape(values, {values.size()}); };
  options = {list(options.scale), list(options.bias), options.epsilon};
  return reshape(batch_norm(flatten_at(x, 1), list(call.input(3)), list(call.input(4)), options), x.shape());
}

Outputs trace_instance_norm(Call& call) {
  const Tensor& x = call.input(0);
  return group_norm(x, x.dim(1), norm_options(call, call.input(2)));
}

Outputs trace_group_norm(Call& call) {
  const Tensor& x = call.input(0);
  const auto groups = call.require<std::int64_t>("num_groups");
  NormOptions options = norm_options(call, call.input(2));
  // Until opset 21, scale and bias held one value a group.
  if (call.opset() < 21 && groups > 0) {
    for (Tensor* values : {&options.scale, &options.bias})
      *values = reshape(broadcast_to(unsqueeze(*values, 1), {groups, x.dim(1) / groups}), {-1});
  }
  return cast(group_norm(stashed_input(call), groups, options), x.dtype());
}

Outputs trace_layer_norm(Call& call) {
  const Tensor& x = call.input(0);
  const std::int64_t first_axis = normal_axis(call.integer("axis", -1), x.rank());
  const NormOptions options = norm_options(call, call.optional_input(2));
  const Tensor y = cast(layer_norm(stashed_input(call), options, first_axis), x.dtype());
  if (!call.wants_output(1) && !call.wants_output(2)) return y;

  const Tensor wide = to_compute(stashed_input(call));
  const DType stash = type_attribute(call, "stash_type", DType::f32);
  const Axes axes = axis_range(first_axis, x.rank());
  return std::vector{y, cast(mean(wide, axes, {.keep_dims = true}), stash),
                     cast(rsqrt(variance(wide, axes, {.keep_dims = true}) + options.epsilon), stash)};
}

/// This one alone takes the scale's type.
Outputs trace_rms_norm(Call& call) {
  return cast(rms_norm(stashed_input(call), norm_options(call, {}), call.integer("axis", -1)), call.input(1).dtype());
}

Outputs trace_image_scaler(Call& call) {
  const Tensor x = with_rank(call.input(0), 4, "input");
  const Tensor y = x * call.real("scale", 1);
  const auto bias = call.find<std::vector<float>>("bias");
  return bias ? cast(y + along(with_shape(list_tensor(*bias), {x.dim(1)}, "bias"), 1, 4), x.dtype()) : y;
}

Outputs trace_lp_norm(Call& call) {
  const Tensor x = to_compute(call.input(0));
  const Axes axes{call.integer("axis", -1)};
  const std::int64_t p = call.integer("p", 2);
  if (p != 1 && p != 2) fail("p={} is not supported", p);
  const Tensor norm = p == 1 ? sum(abs(x), axes, {.keep_dims = true}) : sqrt(sum(square(x), axes, {.keep_dims = true}));
  return cast(where(norm == 0, 0, x / norm), call.input(0).dtype());
}

Outputs trace_mean_variance_norm(Call& call) {
  const Tensor x = to_compute(call.input(0));
  const Axes axes = call.find<Integers>("axes").value_or(Axes{0, 2, 3});
  const Tensor deviation = sqrt(variance(x, axes, {.keep_dims = true})) + call.real("epsilon", 1e-9F);
  return cast((x - mean(x, axes, {.keep_dims = true})) / deviation, call.input(0).dtype());
}

/// The mean square of neighbouring channels is a pool, once they are made a spatial axis.
Outputs trace_local_response_norm(Call& call) {
  const Tensor& x = call.input(0);
  const std::int64_t size = positive(call.require<std::int64_t>("size"), "size");
  expect_within_limit(call, {size}, DType::u8, "window");
  const Tensor squares = reshape(square(to_compute(x)), {x.dim(0), 1, x.dim(1), product(sizes_of(x, 2))});
  const Tensor energy = average_pool(squares, {size, 1},
                                     {.stride = 1, .padding = {(size - 1) / 2, 0, size / 2, 0}, .count_padding = true});
  const Tensor base = reshape(energy, x.shape()) * call.real("alpha", 1e-4F) + call.real("bias", 1);
  return cast(x * pow(base, -call.real("beta", 0.75F)), x.dtype());
}

constexpr Operator norm_table[] = {
    {"BatchNormalization", 7, trace_batch_norm},
    {"GroupNormalization", 18, trace_group_norm},
    {"ImageScaler", 7, trace_image_scaler},  // ONNX has dropped it, but old converters write it
    {"InstanceNormalization", 7, trace_instance_norm},
    {"LRN", 7, trace_local_response_norm},
    {"LayerNormalization", 7, trace_layer_norm},  // onnxruntime had it before opset 17
    {"LpNormalization", 7, trace_lp_norm},
    {"MeanVarianceNormalization", 9, trace_mean_variance_norm},
    {"RMSNormalization", 23, trace_rms_norm},
    {"SimplifiedLayerNormalization", 7, trace_rms_norm},  // onnxruntime's, though it is in ONNX's domain
};

}  // namespace

Operators norm_operators() { return norm_table; }

}  // namespace rabbet::detail::onnx
