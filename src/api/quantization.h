// The forms that all quantised operators take, and that the passes look for. Scales and zero points broadcast.
#pragma once

#include "rabbet/tensor.h"

namespace rabbet::detail {

/// x / scale as codes of the zero point's type. Integers round to even, add the zero point, and saturate.
Tensor quantized(const Tensor& x, const Tensor& scale, const Tensor& zero_point);
/// (codes - zero point) * scale, in f32. The zero point may be undefined.
Tensor dequantized(const Tensor& codes, const Tensor& scale, const Tensor& zero_point);
/// The same with parameters for each run of `block` codes along an axis. The last run may be short.
Tensor dequantized(const Tensor& codes, const Tensor& scale, const Tensor& zero_point, int64_t axis, int64_t block);
/// codes - zero point, in i32. A product of two of these is exact, and runs on 8-bit kernels.
Tensor centred(const Tensor& codes, const Tensor& zero_point);
/// The fields of i8 or u8 bytes, low bits first, each in a byte of that type. The last axis grows.
Tensor unpacked(const Tensor& bytes, int64_t bits);

}  // namespace rabbet::detail
