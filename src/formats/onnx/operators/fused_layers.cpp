// The layers and activations that onnxruntime's optimiser has fused. They are taken apart, and the passes fuse them
// anew.
#include <array>

#include "formats/onnx/operators/linalg.h"
#include "formats/onnx/operators/window.h"

namespace rabbet::detail::onnx {
namespace {

/// `parameter(i)` gives the activation's own attributes, in ONNX's order.
template <class Parameter>
Tensor activated(Call& call, const Tensor& x, const Parameter& parameter) {
  const std::string_view name = call.choice(
      "activation", {"", "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "ParametricSoftplus", "Relu",
                     "ScaledTanh", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"});
  if (name == "Clip") return clip(x, parameter(0), parameter(1));
  if (name == "Elu") return elu(x, parameter(0));
  if (name == "HardSigmoid") return clip(x * parameter(0) + parameter(1), 0, 1);
  if (name == "HardSwish") return hard_swish(x);
  if (name == "LeakyRelu") return leaky_relu(x, parameter(0));
  if (name == "ParametricSoftplus") return softplus(x * parameter(1)) * parameter(0);
  if (name == "Relu") return relu(x);
  if (name == "ScaledTanh") return tanh(x * parameter(1)) * parameter(0);
  if (name == "Selu") return elu(x, parameter(0)) * parameter(2);
  if (name == "Sigmoid") return sigmoid(x);
  if (name == "Softplus") return softplus(x);
  if (name == "Softsign") return x / (abs(x) + 1);
  if (name == "Tanh") return tanh(x);
  return name == "ThresholdedRelu" ? where(x > parameter(0), x, 0) : x;
}

Tensor convolved(Call& call, const Tensor& x, const Tensor& weight) {
  Window window = filter_window(call, weight);
  window.resolve_padding(x);
  return convolve(call, window, x, weight, call.optional_input(2));
}

Outputs trace_fused_conv(Call& call) {
  Tensor y = convolved(call, call.input(0), call.input(1));
  if (call.has_input(3)) y = y + with_sizes(call.input(3), followed_shape(y), "Z");
  const auto parameters = call.find<std::vector<float>>("activation_params").value_or(std::vector<float>{});
  return activated(call, y, [&](std::size_t i) -> double {
    if (i >= parameters.size()) fail("its activation needs more than {} activation_params", parameters.size());
    return parameters[i];
  });
}

/// Its filters are channels last too.
Outputs trace_nhwc_conv(Call& call) {
  return channels_to_back(convolved(call, channels_to_front(call.input(0)), channels_to_front(call.input(1))));
}

Outputs trace_fused_gemm(Call& call) {
  constexpr std::array<std::string_view, 3> names{"activation_alpha", "activation_beta", "activation_gamma"};
  return activated(call, gemm(call), [&](std::size_t i) -> double { return call.require<float>(names.at(i)); });
}

Outputs trace_fused_matmul(Call& call) {
  const auto operand = [&](std::size_t i, bool transposes, bool moves_batch) {
    Tensor x = call.input(i);
    if (moves_batch && x.rank() < 3) fail("{} has no batch to transpose", to_string(x.shape()));
    if (moves_batch) x = permute(x, joined(axis_range(1, x.rank() - 1), {0, x.rank() - 1}));
    return transposes && x.rank() > 1 ? transpose(x) : x;
  };
  const Tensor a = operand(0, call.flag("transA"), call.flag("transBatchA"));
  return scaled(matmul(a, operand(1, call.flag("transB"), call.flag("transBatchB"))), call.real("alpha", 1));
}

/// Along the last axis, if that input is there.
Tensor plus_bias(Call& call, const Tensor& x, std::size_t index) {
  return call.has_input(index) ? x + with_sizes(call.input(index), {followed_dim(x, -1)}, "bias") : x;
}

Outputs trace_bias_gelu(Call& call) { return gelu(plus_bias(call, call.input(0), 1)); }
Outputs trace_fast_gelu(Call& call) { return gelu_tanh(plus_bias(call, call.input(0), 1)); }
Outputs trace_gemm_fast_gelu(Call& call) { return gelu_tanh(plus_bias(call, matmul(call.input(0), call.input(1)), 2)); }
Outputs trace_bias_add(Call& call) { return plus_bias(call, call.input(0), 1) + call.input(2); }

Outputs trace_bias_split_gelu(Call& call) {
  const Tensor x = plus_bias(call, call.input(0), 1);
  const std::vector<Tensor> halves = split(x, {x.dim(-1) / 2, x.dim(-1) / 2}, -1);
  return halves[0] * gelu(halves[1]);
}

constexpr Operator fused_layer_table[] = {
    {"com.microsoft.BiasAdd", 0, trace_bias_add},
    {"com.microsoft.BiasGelu", 0, trace_bias_gelu},
    {"com.microsoft.BiasSplitGelu", 0, trace_bias_split_gelu},
    {"com.microsoft.FastGelu", 0, trace_fast_gelu},
    {"com.microsoft.FusedConv", 0, trace_fused_conv},
    {"com.microsoft.FusedGemm", 0, trace_fused_gemm},
    {"com.microsoft.FusedMatMul", 0, trace_fused_matmul},
    {"com.microsoft.Gelu", 0, unary<gelu>},
    {"com.microsoft.GemmFastGelu", 0, trace_gemm_fast_gelu},
    {"com.microsoft.NhwcConv", 0, trace_nhwc_conv},
    {"com.microsoft.TransposeMatMul", 0, trace_fused_matmul},
};

}  // namespace

Operators fused_layer_operators() { return fused_layer_table; }

}  // namespace rabbet::detail::onnx
