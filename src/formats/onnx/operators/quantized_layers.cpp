// The operators of com.microsoft that are a float operator on codes. They import as their QDQ form would.
#include "formats/onnx/operators/codes.h"

namespace rabbet::detail::onnx {
namespace {

constexpr std::string_view microsoft = "com.microsoft";

/// The values of the codes, the scale and the zero point from input `first` on.
Tensor real_input(Call& call, std::size_t first) { return byte_codes(call, first, "input").laid_out(single).real(); }

/// With the scale and the zero point from input `first` on, and the type of the input `like`.
Tensor as_codes(Call& call, const Tensor& y, std::size_t first, std::size_t like = 0) {
  const Codes codes = byte_codes(call.input(like), call.input(first), call.optional_input(first + 1), "result");
  const Tensor zero =
      codes.zero.defined() ? single(codes.zero, "result's zero point") : zeros({}, codes.values.dtype());
  return quantized(y, single(codes.scale, "result's scale"), zero);
}

Tensor in_floats(Call& call, std::string_view type, const Tensor& x, std::int64_t opset = newest_opset) {
  return call.trace_as("", type, opset, {x}).front();
}

Tensor pooled(Call& call, std::string_view type, const Tensor& x, bool is_channels_last) {
  if (x.rank() < 3) fail("its input {} has no spatial axis", to_string(x.shape()));
  return is_channels_last ? channels_to_back(in_floats(call, type, channels_to_front(x))) : in_floats(call, type, x);
}

Outputs trace_quantized_add(Call& call) { return as_codes(call, real_input(call, 0) + real_input(call, 3), 6); }
Outputs trace_quantized_mul(Call& call) { return as_codes(call, real_input(call, 0) * real_input(call, 3), 6); }
Outputs trace_quantized_sigmoid(Call& call) { return as_codes(call, sigmoid(real_input(call, 0)), 3); }
Outputs trace_quantized_leaky_relu(Call& call) {
  return as_codes(call, in_floats(call, "LeakyRelu", real_input(call, 0)), 3);
}
Outputs trace_nhwc_max_pool(Call& call) { return pooled(call, "MaxPool", call.input(0), true); }

Outputs trace_quantized_average_pool(Call& call) {
  return as_codes(call, pooled(call, "AveragePool", real_input(call, 0), call.flag("channels_last")), 3);
}

Outputs trace_quantized_global_average_pool(Call& call) {
  return as_codes(call, pooled(call, "GlobalAveragePool", real_input(call, 0), call.flag("channels_last")), 3);
}

/// It names the opset of the Softmax that it stands for, but its axis is the last by default in any.
Outputs trace_quantized_softmax(Call& call) {
  const auto stated = call.require<std::int64_t>("opset");
  const std::int64_t opset = stated < 13 && call.find<std::int64_t>("axis") ? oldest_opset : newest_opset;
  return as_codes(call, in_floats(call, "Softmax", real_input(call, 0), opset), 3);
}

Outputs trace_quantized_where(Call& call) {
  return as_codes(call, where(call.input(0), real_input(call, 1), real_input(call, 4)), 7, 1);
}

Outputs trace_quantized_concat(Call& call) {
  if (call.input_count() < 5 || call.input_count() % 3 != 2)
    fail("it needs the result's scale and zero point, and then three inputs for each part");
  // Each part is quantised first, so that only bytes are joined.
  std::vector<Tensor> parts;
  for (std::size_t i = 2; i < call.input_count(); i += 3) parts.push_back(as_codes(call, real_input(call, i), 0, i));
  return concat(parts, call.require<std::int64_t>("axis"));
}

Outputs trace_quantized_attention(Call& call) {
  const Codes x = byte_codes(call.input(0), call.input(3), call.optional_input(6), "input").laid_out(single);
  const Codes given = byte_codes(call.input(1), call.input(4), call.optional_input(7), "weight");
  const Codes weight = given.laid_out([&](auto& part, auto role) { return per_axis(part, given.values, 1, role); });
  std::vector<Tensor> results =
      call.trace_as(microsoft, "Attention", 0,
                    {x.real(), weight.real(), call.input(2), call.optional_input(5), call.optional_input(8)});
  for (Tensor& result : results) result = cast(result, x.scale.dtype());
  return results;
}

/// Its five weights are inputs 2 to 6, with their scales from 8 on and their zero points from 13 on.
Outputs trace_quantized_embed_layer_norm(Call& call) {
  std::vector<Tensor> inputs{call.input(0), call.optional_input(1)};
  for (std::size_t i = 2; i <= 6; ++i) {
    const auto real = [&] {
      return byte_codes(call.input(i), call.input(i + 6), call.optional_input(i + 11), "weight")
          .laid_out(single)
          .real();
    };
    inputs.push_back(i == 4 && !call.has_input(i) ? Tensor() : real());
  }
  inputs.push_back(call.optional_input(7));
  return call.trace_as(microsoft, "EmbedLayerNormalization", 0, inputs);
}

/// [directions, k, 4 * hidden], with parameters for each direction or each of its columns, as LSTM takes them.
Tensor lstm_weights(Call& call, std::size_t index, std::size_t scale, std::string_view role) {
  const Tensor codes = transpose(with_rank(call.input(index), 3, role));
  const auto lay = [&](const Tensor& parameter, std::string_view name) {
    if (parameter.rank() < 2) return per_axis(parameter, codes, 0, name);
    return unsqueeze(with_shape(parameter, {codes.dim(0), codes.dim(1)}, name), 2);
  };
  return byte_codes(codes, call.input(scale), call.optional_input(scale + 1), role).laid_out(lay).real();
}

/// onnxruntime also quantises the hidden state at each step. Here it stays a float, so one kernel runs all steps.
Outputs trace_quantized_lstm(Call& call) {
  const Tensor& x = call.input(0);
  std::vector inputs{cast(dynamic_codes(x).real(), x.dtype()), lstm_weights(call, 1, 8, "W"),
                     lstm_weights(call, 2, 10, "R")};
  for (std::size_t i = 3; i < 8; ++i) inputs.push_back(call.optional_input(i));
  return call.trace_as("", "LSTM", newest_opset, inputs);
}

constexpr Operator quantized_layer_table[] = {
    {"com.microsoft.DynamicQuantizeLSTM", 0, trace_quantized_lstm},
    {"com.microsoft.NhwcMaxPool", 0, trace_nhwc_max_pool},
    {"com.microsoft.QAttention", 0, trace_quantized_attention},
    {"com.microsoft.QEmbedLayerNormalization", 0, trace_quantized_embed_layer_norm},
    {"com.microsoft.QLinearAdd", 0, trace_quantized_add},
    {"com.microsoft.QLinearAveragePool", 0, trace_quantized_average_pool},
    {"com.microsoft.QLinearConcat", 0, trace_quantized_concat},
    {"com.microsoft.QLinearGlobalAveragePool", 0, trace_quantized_global_average_pool},
    {"com.microsoft.QLinearLeakyRelu", 0, trace_quantized_leaky_relu},
    {"com.microsoft.QLinearMul", 0, trace_quantized_mul},
    {"com.microsoft.QLinearSigmoid", 0, trace_quantized_sigmoid},
    {"com.microsoft.QLinearSoftmax", 0, trace_quantized_softmax},
    {"com.microsoft.QLinearWhere", 0, trace_quantized_where},
};

}  // namespace

Operators quantized_layer_operators() { return quantized_layer_table; }

}  // namespace rabbet::detail::onnx
