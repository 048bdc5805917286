// What the composites mean, in terms of other operations.
#pragma once

#include "api/dispatch.h"

namespace rabbet::detail {

/// Traces a composite's decomposition. The graph has an input for each operand, and one output.
Graph decompose(const Op& composite, std::span<const TensorSpec> operands);

Tensor decomposition(const Softmax& op, Operands in);
Tensor decomposition(const Norm& op, Operands in);
Tensor decomposition(const Resize& op, Operands in);

/// The type that statistics of `dtype` are worked out in.
inline DType statistics_type(DType dtype) { return is_floating(dtype) ? compute_type(dtype) : DType::f64; }

/// The sum over `axes`, which are kept, divided by their count less `correction`. It is never 16-bit.
Tensor wide_mean(const Tensor& x, const Axes& axes, double correction = 0);

}  // namespace rabbet::detail
