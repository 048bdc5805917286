// Integers that stand for (value - zero point) * scale. Their products accumulate exactly, in i32.
#include "api/quantization.h"
#include "formats/onnx/operators/window.h"

namespace rabbet::detail::onnx {
namespace {

/// A scale or a zero point made to broadcast against x: it serves the whole, each position of an axis, or each block.
Tensor spread(const Tensor& parameter, const Tensor& x, std::int64_t axis, std::int64_t block_size = 0) {
  if (parameter.size() == 1) return reshape(parameter, {});
  if (block_size == 0) return along(with_shape(parameter, {x.dim(axis)}, "scale or zero point"), axis, x.rank());
  Shape blocks = x.shape();
  blocks[normal_axis(axis, x.rank())] = (x.dim(axis) - 1) / positive(block_size, "block_size") + 1;
  return take(with_shape(parameter, blocks, "scale or zero point"), floor_divide(arange(0, x.dim(axis)), block_size),
              axis);
}

Tensor quantized(const Tensor& steps, const Tensor& zero_point) {
  return detail::quantized(steps, ones({}), zero_point);
}

Outputs trace_quantize(Call& call) {
  call.ignore("saturate");  // It applies only to the 8-bit floats.
  const Tensor& x = call.input(0);
  const std::int64_t axis = call.integer("axis", 1);
  const std::int64_t block_size = call.integer("block_size", 0);
  const DType stated = type_attribute(call, "output_dtype", DType::u8);
  const Tensor scale = spread(call.input(1), x, axis, block_size);
  const DType precision = type_attribute(call, "precision", is_floating(scale.dtype()) ? scale.dtype() : DType::f32);
  const Tensor zero_point = call.has_input(2) ? spread(call.input(2), x, axis, block_size) : zeros({}, stated);
  if (precision == DType::f32) return detail::quantized(x, scale, zero_point);
  return quantized(to_compute(cast(x, precision) / cast(scale, precision)), zero_point);
}

Outputs trace_dequantize(Call& call) {
  const Tensor& x = call.input(0);
  const std::int64_t axis = call.integer("axis", 1);
  const std::int64_t block_size = call.integer("block_size", 0);
  const DType dtype = type_attribute(call, "output_dtype", call.input(1).dtype());
  if (block_size > 0 && call.input(1).size() > 1)
    return cast(dequantized(x, call.input(1), call.optional_input(2), normal_axis(axis, x.rank()), block_size), dtype);
  const Tensor zero_point = call.has_input(2) ? spread(call.input(2), x, axis) : Tensor();
  return cast(dequantized(x, spread(call.input(1), x, axis), zero_point), dtype);
}

/// Packed zero points fill whole bytes in each row.
Outputs trace_matmul_nbits(Call& call) {
  call.ignore("accuracy_level");
  const Tensor& x = call.input(0);
  const std::int64_t k = call.integer("K", 0);
  const std::int64_t n = call.integer("N", 0);
  const std::int64_t bits = call.integer("bits", 4);
  const std::int64_t block = positive(call.integer("block_size", 0), "block_size");
  const std::int64_t blocks = (k - 1) / block + 1;
  Tensor zero_point = full({n, blocks}, 1 << (bits - 1), DType::u8);
  if (call.has_input(3)) zero_point = reshape(call.input(3), {n, -1});
  if (call.has_input(3) && zero_point.dtype() == DType::u8)
    zero_point = slice(unpacked(zero_point, bits), 1, 0, blocks);
  const Tensor codes = unpacked(reshape(call.input(1), {n, -1}), bits);
  const Tensor weights = slice(dequantized(codes, reshape(call.input(2), {n, blocks}), zero_point, 1, block), 1, 0, k);
  const Tensor product = matmul(x, transpose(cast(weights, x.dtype())));
  return call.has_input(5) ? product + call.input(5) : product;
}

Outputs trace_dynamic_quantize(Call& call) {
  const Tensor& x = call.input(0);
  const Tensor low = minimum(min(x), 0);
  const Tensor range = maximum(max(x), 0) - low;
  const Tensor scale = where(range == 0, 1, range / 255);
  const Tensor zero_point = cast(round(-low / scale), DType::u8);
  return std::vector{detail::quantized(x, scale, zero_point), scale, zero_point};
}

/// A list of parameters has one for each row of the left matrix, or for each column of the right.
Tensor by_rows(const Tensor& parameter) {
  return parameter.defined() && parameter.rank() == 1 && parameter.size() > 1 ? unsqueeze(parameter, 1) : parameter;
}

Outputs trace_matmul_integer(Call& call) {
  return matmul(centred(call.input(0), by_rows(call.optional_input(2))),
                centred(call.input(1), call.optional_input(3)));
}

Outputs trace_quantized_matmul(Call& call) {
  const Tensor sums = matmul(centred(call.input(0), by_rows(call.input(2))), centred(call.input(3), call.input(5)));
  const Tensor scale = to_compute(by_rows(call.input(1))) * call.input(4) / by_rows(call.input(6));
  return quantized(cast(sums, DType::f32) * scale, by_rows(call.input(7)));
}

Tensor integer_conv(Call& call, const Tensor& x_zero, const Tensor& weight, const Tensor& weight_zero,
                    const Tensor& bias) {
  const Tensor x = centred(call.input(0), x_zero.defined() ? reshape(x_zero, {}) : x_zero);
  const Tensor filter = centred(weight, weight_zero.defined() ? spread(weight_zero, weight, 0) : weight_zero);
  Window window = filter_window(call, filter);
  window.resolve_padding(x);
  return convolve(call, window, x, filter, bias);
}

Outputs trace_conv_integer(Call& call) {
  return integer_conv(call, call.optional_input(2), call.input(1), call.optional_input(3), {});
}

Outputs trace_quantized_conv(Call& call) {
  const Tensor sums = integer_conv(call, call.input(2), call.input(3), call.input(5), call.optional_input(8));
  const Tensor scale = reshape(call.input(1), {}) * spread(call.input(4), sums, 1) / reshape(call.input(6), {});
  return quantized(cast(sums, DType::f32) * scale, reshape(call.input(7), {}));
}

constexpr Operator quantization_table[] = {
    {"ConvInteger", 10, trace_conv_integer},
    {"DequantizeLinear", 10, trace_dequantize},
    {"DynamicQuantizeLinear", 11, trace_dynamic_quantize},
    {"MatMulInteger", 10, trace_matmul_integer},
    {"QLinearConv", 10, trace_quantized_conv},
    {"QLinearMatMul", 10, trace_quantized_matmul},
    {"QuantizeLinear", 10, trace_quantize},
    {"com.microsoft.MatMulNBits", 0, trace_matmul_nbits},
};

}  // namespace

Operators quantization_operators() { return quantization_table; }

}  // namespace rabbet::detail::onnx
