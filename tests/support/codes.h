// Random operands for quantised products.
#pragma once

#include "api/quantization.h"
#include "rabbet/rabbet.h"
#include "support/dice.h"

namespace rabbet::test {

/// Over the whole range of an integer type. FP8 codes are small integers, whose sums every kernel gets exactly.
inline Tensor random_codes(Dice& dice, const Shape& shape, DType dtype) {
  const Tensor unit = uniform(shape, dice.between(0, 1 << 30));
  return cast(floor(is_floating(dtype) ? unit * 9 - 4 : unit * 256 - (dtype == DType::i8 ? 128 : 0)), dtype);
}

inline DType random_sign(Dice& dice) { return dice.one_in(2) ? DType::i8 : DType::u8; }

/// Powers of two from `largest` down, so that no order of the arithmetic moves a tie.
inline Tensor exact_scales(Dice& dice, const Shape& shape, double largest) {
  return cast(where(uniform(shape, dice.between(0, 1 << 30)) < 0.5, largest, largest / 2), DType::f32);
}

/// A tensor's scale and zero point.
struct Grid {
  double scale;
  int64_t zero;
  DType dtype;

  Tensor quantize(const Tensor& x) const {
    return detail::quantized(x, full({}, scale, DType::f32), full({}, zero, dtype));
  }
  Tensor dequantize(const Tensor& codes) const {
    return detail::dequantized(codes, full({}, scale, DType::f32), full({}, zero, dtype));
  }
  Tensor round_trip(const Tensor& x) const { return dequantize(quantize(x)); }
};

}  // namespace rabbet::test
