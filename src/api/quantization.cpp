#include "api/quantization.h"

#include "api/dispatch.h"
#include "api/sizes.h"
#include "rabbet/creation.h"
#include "rabbet/elementwise.h"

namespace rabbet::detail {

Tensor quantized(const Tensor& x, const Tensor& scale, const Tensor& zero_point) {
  const DType dtype = zero_point.dtype();
  if (is_floating(dtype)) return cast(dispatch(Elementwise{Fn::divide, DType::f32}, {x, scale}), dtype);
  return cast(dispatch(Elementwise{Fn::quantize, DType::f32}, {x, scale, zero_point}), dtype);
}

Tensor dequantized(const Tensor& codes, const Tensor& scale, const Tensor& zero_point) {
  const Tensor zero = zero_point.defined() ? zero_point : zeros({}, codes.dtype());
  return dispatch(Elementwise{Fn::dequantize, DType::f32}, {codes, scale, zero});
}

Tensor dequantized(const Tensor& codes, const Tensor& scale, const Tensor& zero_point, int64_t axis, int64_t block) {
  const int64_t size = codes.dim(axis);
  block = std::clamp<int64_t>(size, 1, block);
  Shape added(codes.rank());
  added[axis] = round_up(size, block) - size;
  const Tensor whole = added[axis] > 0 ? pad(codes, Shape(codes.rank()), added) : codes;
  Sizes blocks = followed_shape(whole);
  blocks[axis] = block;
  blocks.insert(blocks.begin() + axis, ceil_div(size, block));
  const auto by_block = [&](const Tensor& given) { return given.defined() ? unsqueeze(given, axis + 1) : given; };
  const Tensor values = dequantized(reshape_to(whole, blocks), by_block(scale), by_block(zero_point));
  return slice(reshape_to(values, followed_shape(whole)), axis, 0, size);
}

Tensor centred(const Tensor& codes, const Tensor& zero_point) {
  return dispatch(Elementwise{Fn::subtract, DType::i32},
                  {codes, zero_point.defined() ? zero_point : zeros({}, codes.dtype())});
}

Tensor unpacked(const Tensor& bytes, int64_t bits) {
  if (bits == 8) return bytes;
  const DType dtype = bytes.dtype();
  Sizes shape = followed_shape(bytes);
  shape.back() = shape.back() * (8 / bits);
  const Elementwise extract{Fn::extract_bits, dtype};
  const Tensor firsts = arange(0, 8, bits, dtype, bytes.device());
  return reshape_to(dispatch(extract, {unsqueeze(bytes, -1), firsts, full({}, bits, dtype, bytes.device())}), shape);
}

}  // namespace rabbet::detail
