// Activations, softmax and dropout.
#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {
namespace {

Outputs trace_leaky_relu(Call& call) { return leaky_relu(call.input(0), call.real("alpha", 0.01F)); }
Outputs trace_elu(Call& call) { return elu(call.input(0), call.real("alpha", 1)); }
Outputs trace_softsign(Call& call) { return call.input(0) / (abs(call.input(0)) + 1); }
Outputs trace_mish(Call& call) { return call.input(0) * tanh(softplus(call.input(0))); }

Outputs trace_prelu(Call& call) {
  const Tensor& x = call.input(0);
  return is_floating(x.dtype()) ? leaky_relu(x, call.input(1)) : where(x < 0, x * call.input(1), x);
}

Outputs trace_selu(Call& call) {
  return elu(call.input(0), call.real("alpha", 1.6732632F)) * call.real("gamma", 1.050701F);
}

Outputs trace_celu(Call& call) {
  const Tensor& x = call.input(0);
  const double alpha = call.real("alpha", 1);
  return relu(x) + minimum(expm1(x / alpha) * alpha, 0);
}

Outputs trace_thresholded_relu(Call& call) { return where(call.input(0) > call.real("alpha", 1), call.input(0), 0); }

Outputs trace_hard_sigmoid(Call& call) {
  const double alpha = call.real("alpha", 0.2F);
  const double beta = call.real("beta", 0.5F);
  if (alpha == 1.0F / 6 && beta == 0.5) return hard_sigmoid(call.input(0));
  return clip(call.input(0) * alpha + beta, 0, 1);
}

Tensor swish(const Tensor& x, double alpha) { return alpha == 1 ? silu(x) : x * sigmoid(x * alpha); }
Outputs trace_swish(Call& call) { return swish(call.input(0), call.real("alpha", 1)); }
Outputs trace_quick_gelu(Call& call) { return swish(call.input(0), call.real("alpha", 1.702F)); }

Outputs trace_gelu(Call& call) {
  return call.choice("approximate", {"none", "tanh"}) == "none" ? gelu(call.input(0)) : gelu_tanh(call.input(0));
}

template <Outputs (*gate)(Call&)>
Outputs gated(Call& call) {
  return gate(call).tensors.front() * with_sizes(call.input(1), followed_shape(call.input(0)), "second input");
}

Outputs trace_shrink(Call& call) {
  const Tensor& x = call.input(0);
  const double limit = call.real("lambd", 0.5F);
  const double bias = call.real("bias", 0);
  return cast(where(x < -limit, x + bias, where(x > limit, x - bias, 0)), x.dtype());
}

Tensor hardmax(const Tensor& x, std::int64_t axis) {
  if (x.size() == 0) return x;
  return cast(argmax(x, {axis}, {.keep_dims = true}) == positions(x.dim(axis), axis, x.rank()), x.dtype());
}

using Softmax = Tensor (*)(const Tensor&, std::int64_t);

template <Softmax function>
Outputs along_axis(Call& call) {
  return function(call.input(0), call.integer("axis", -1));
}

/// Before opset 13, the axis and all those after it count as one.
template <Softmax function>
Outputs from_axis_on(Call& call) {
  const Tensor& x = call.input(0);
  const std::int64_t axis = normal_axis(call.integer("axis", 1), x.rank());
  return axis == x.rank() - 1 ? function(x, axis) : reshape_to(function(flatten_at(x, axis), 1), followed_shape(x));
}

Outputs trace_dropout(Call& call) {
  call.ignore("ratio");
  call.ignore("seed");
  const bool has_ratio = call.has_input(1);
  const bool training = call.has_input(2) && call.input_scalar(2).as<bool>();
  if (training && (!has_ratio || call.input_scalar(1).as<double>() != 0)) fail("training_mode is not supported");
  const Tensor& x = call.input(0);
  if (!call.wants_output(1)) return x;
  return std::vector{x, expand_to(ones({}, call.opset() < 10 ? x.dtype() : DType::boolean), followed_shape(x))};
}

constexpr Operator activation_table[] = {
    {"Celu", 12, trace_celu},
    {"Dropout", 7, trace_dropout},
    {"Elu", 7, trace_elu},
    {"GeGLU", 29, gated<trace_gelu>},
    {"Gelu", 20, trace_gelu},
    {"HardSigmoid", 7, trace_hard_sigmoid},
    {"HardSwish", 14, unary<hard_swish>},
    {"Hardmax", 7, from_axis_on<hardmax>},
    {"Hardmax", 13, along_axis<hardmax>},
    {"LeakyRelu", 7, trace_leaky_relu},
    {"LogSoftmax", 7, from_axis_on<log_softmax>},
    {"LogSoftmax", 13, along_axis<log_softmax>},
    {"Mish", 18, trace_mish},
    {"PRelu", 7, trace_prelu},
    {"Relu", 7, unary<relu>},
    {"Selu", 7, trace_selu},
    {"Shrink", 9, trace_shrink},
    {"Sigmoid", 7, unary<sigmoid>},
    {"Softmax", 7, from_axis_on<softmax>},
    {"Softmax", 13, along_axis<softmax>},
    {"Softplus", 7, unary<softplus>},
    {"Softsign", 7, trace_softsign},
    {"SwiGLU", 28, gated<trace_swish>},
    {"Swish", 24, trace_swish},
    {"ThresholdedRelu", 10, trace_thresholded_relu},
    {"com.microsoft.QuickGelu", 0, trace_quick_gelu},
};

}  // namespace

Operators activation_operators() { return activation_table; }

}  // namespace rabbet::detail::onnx
