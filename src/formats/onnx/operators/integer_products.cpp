// Matrix products and convolutions of codes. Integers accumulate exactly, in i32.
#include "formats/onnx/operators/codes.h"
#include "formats/onnx/operators/linalg.h"
#include "formats/onnx/operators/window.h"

namespace rabbet::detail::onnx {
namespace {

/// A matrix's parameters may differ along any axis but the one that is summed. A list runs along the other of the two.
Codes as_operand(const Codes& codes, std::int64_t summed) {
  const Tensor& x = codes.values;
  return codes.laid_out([&](const Tensor& parameter, std::string_view role) {
    if (is_single(parameter) || x.rank() < 2) return single(parameter, role);
    const Tensor laid = parameter.rank() == 1 && summed == -1 ? unsqueeze(parameter, 1) : parameter;
    if (!broadcasts_to(laid, x) || (laid.rank() >= -summed && followed_dim(laid, summed) != 1)) {
      fail("its {} {} should hold one number, or one for each {} of {}", role, to_string(parameter.shape()),
           summed == -1 ? "row" : "column", to_string(x.shape()));
    }
    return laid;
  });
}

Codes by_rows(const Codes& codes) { return as_operand(codes, -1); }
Codes by_columns(const Codes& codes) { return as_operand(codes, -2); }

/// What one unit of their sums is worth.
Tensor unit_of(const Codes& a, const Codes& b) { return to_compute(a.scale) * b.scale; }

Tensor with_integers(const Tensor& bias) {
  if (bias.defined() && bias.dtype() != DType::i32) fail("its bias must hold i32, but is {}", to_string(bias.spec()));
  return bias;
}

/// The zero point of a result that is given in its own steps.
Tensor result_zero(const Tensor& zero) {
  if (!is_byte_integer(zero.dtype()))
    fail("its result's zero point must be i8 or u8, but is {}", to_string(zero.spec()));
  return zero;
}

Tensor requantized(const Tensor& sums, const Tensor& scale, const Tensor& zero) {
  return quantized(cast(sums, DType::f32) * scale, ones({}), result_zero(zero));
}

Tensor result_scale(Call& call, std::size_t index) {
  return single(with_floats(call.input(index), "result's scale"), "result's scale");
}

Outputs trace_matmul_integer(Call& call) {
  const Codes a = by_rows(byte_codes(call.input(0), {}, call.optional_input(2), "A"));
  const Codes b = by_columns(byte_codes(call.input(1), {}, call.optional_input(3), "B"));
  return matmul(a.whole(), b.whole());
}

/// From opset 21, any of the three may be 8-bit floats.
Outputs trace_quantized_matmul(Call& call) {
  const auto operand = [&](std::size_t first, std::string_view role) {
    if (!is_byte_float(call.input(first).dtype())) return byte_codes(call, first, role);
    check_zero_type(call.input(first), call.optional_input(first + 2));
    return Codes{call.input(first), with_floats(call.input(first + 1), "scale"), call.optional_input(first + 2)};
  };
  const Codes a = by_rows(operand(0, "A"));
  const Codes b = by_columns(operand(3, "B"));
  const bool is_exact = is_integer(a.values.dtype()) && is_integer(b.values.dtype());
  const Tensor product = is_exact ? matmul(a.whole(), b.whole()) : matmul(a.real(), b.real());
  const Codes y = by_rows({product, with_floats(call.input(6), "result's scale"), call.input(7)});
  if (is_exact && !is_byte_float(y.zero.dtype())) return requantized(product, unit_of(a, b) / y.scale, y.zero);
  const Tensor real = is_exact ? cast(product, DType::f32) * unit_of(a, b) : product;
  if (is_byte_float(y.zero.dtype())) return converted(real / y.scale, {y.zero.dtype()}, true);
  return quantized(real, y.scale, result_zero(y.zero));
}

Outputs trace_quantized_gemm(Call& call) {
  const auto operand = [&](std::size_t first, std::string_view role, std::string_view transposes) {
    Codes codes = byte_codes(call, first, role);
    with_rank(codes.values, 2, role);
    if (call.flag(transposes)) codes.values = transpose(codes.values);
    return codes;
  };
  const Codes a = operand(0, "A", "transA").laid_out(single);
  const Codes b = by_columns(operand(3, "B", "transB"));
  Tensor sums = matmul(a.whole(), b.whole());
  if (const Tensor bias = with_integers(call.optional_input(6)); bias.defined()) {
    if (!broadcasts_to(bias, sums))
      fail("C {} does not broadcast to the product {}", to_string(bias.shape()), to_string(sums.shape()));
    sums = sums + bias;
  }
  const Tensor unit = scaled(to_compute(a.scale), call.real("alpha", 1)) * b.scale;
  if (call.has_input(7) != call.has_input(8)) fail("y_scale and y_zero_point come only together");
  if (!call.has_input(7)) return cast(sums, DType::f32) * unit;
  return requantized(sums, unit / result_scale(call, 7), single(call.input(8), "result's zero point"));
}

Tensor real_product(const Codes& left, const Codes& right, const Tensor& bias, DType dtype) {
  const Codes a = by_rows(left);
  const Codes b = by_columns(right);
  const Tensor y = cast(matmul(a.whole(), b.whole()), DType::f32) * unit_of(a, b);
  if (!bias.defined()) return cast(y, dtype);
  return cast(y + with_sizes(with_floats(bias, "bias"), {followed_dim(b.values, -1)}, "bias"), dtype);
}

Outputs trace_matmul_to_float(Call& call) {
  const Codes a = byte_codes(call.input(0), call.input(2), call.optional_input(4), "A");
  const Codes b = byte_codes(call.input(1), call.input(3), call.optional_input(5), "B");
  return real_product(a, b, call.optional_input(6), a.scale.dtype());
}

Outputs trace_dynamic_matmul(Call& call) {
  const Tensor& x = call.input(0);
  return real_product(dynamic_codes(x), byte_codes(call, 1, "B"), call.optional_input(4), x.dtype());
}

Codes by_filters(const Codes& weight) {
  return weight.laid_out([&](auto& part, auto role) { return per_axis(part, weight.values, 0, role); });
}

/// The padding is a real 0, since the image is centred first.
Tensor integer_conv(Call& call, const Codes& x, const Codes& weight, const Tensor& bias) {
  Window window = filter_window(call, weight.values);
  window.resolve_padding(x.values);
  return convolve(call, window, x.whole(), by_filters(weight).whole(), with_integers(bias));
}

Outputs trace_conv_integer(Call& call) {
  const Codes x = byte_codes(call.input(0), {}, call.optional_input(2), "input").laid_out(single);
  return integer_conv(call, x, byte_codes(call.input(1), {}, call.optional_input(3), "weight"), {});
}

Tensor quantized_conv(Call& call, bool is_channels_last) {
  Codes x = byte_codes(call, 0, "input").laid_out(single);
  if (is_channels_last) x.values = channels_to_front(x.values);
  const Codes weight = byte_codes(call, 3, "weight");
  const Tensor sums = integer_conv(call, x, weight, call.optional_input(8));
  const Tensor scale = to_compute(x.scale) * per_axis(weight.scale, sums, 1, "scale") / result_scale(call, 6);
  const Tensor y = requantized(sums, scale, single(call.input(7), "result's zero point"));
  return is_channels_last ? channels_to_back(y) : y;
}

Outputs trace_quantized_conv(Call& call) { return quantized_conv(call, false); }
/// Its filters keep their order.
Outputs trace_conv_of_any_layout(Call& call) { return quantized_conv(call, call.flag("channels_last")); }

constexpr Operator integer_product_table[] = {
    {"ConvInteger", 10, trace_conv_integer},
    {"MatMulInteger", 10, trace_matmul_integer},
    {"QLinearConv", 10, trace_quantized_conv},
    {"QLinearMatMul", 10, trace_quantized_matmul},
    {"com.microsoft.DynamicQuantizeMatMul", 0, trace_dynamic_matmul},
    {"com.microsoft.MatMulIntegerToFloat", 0, trace_matmul_to_float},
    {"com.microsoft.QGemm", 0, trace_quantized_gemm},
    {"com.microsoft.QLinearConv", 0, trace_conv_of_any_layout},
};

}  // namespace

Operators integer_product_operators() { return integer_product_table; }

}  // namespace rabbet::detail::onnx
