#pragma once

#include "api/dispatch.h"

namespace rabbet::detail {

/// The type that statistics of `dtype` are worked out in.
inline DType statistics_type(DType dtype) { return is_floating(dtype) ? compute_type(dtype) : DType::f64; }

/// The sum over `axes`, which are kept, divided by their count less `correction`. It is never narrow.
Tensor wide_mean(const Tensor& x, const Axes& axes, double correction = 0);

}  // namespace rabbet::detail
