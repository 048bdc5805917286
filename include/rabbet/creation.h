// Tensors made from a rule. Inside `compile` they are recorded, and the device is the plan's.
#pragma once

#include <cstdint>

#include "rabbet/tensor.h"

namespace rabbet {

Tensor zeros(const Shape& shape, DType dtype = DType::f32, Device device = {});
Tensor ones(const Shape& shape, DType dtype = DType::f32, Device device = {});
Tensor full(const Shape& shape, Scalar value, DType dtype = DType::f32, Device device = {});

/// start, start + step, ... up to but without stop.
Tensor arange(Scalar start, Scalar stop, Scalar step = 1, DType dtype = DType::i64, Device device = {});

/// Uniform on [0, 1). A seed gives the same values on every device.
Tensor uniform(const Shape& shape, std::uint64_t seed, DType dtype = DType::f32, Device device = {});
/// Mean 0, variance 1. A seed gives the same values on every device, up to rounding.
Tensor normal(const Shape& shape, std::uint64_t seed, DType dtype = DType::f32, Device device = {});

}  // namespace rabbet
