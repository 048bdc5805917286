// What the composites mean, in terms of other operations.
#pragma once

#include "api/dispatch.h"

namespace rabbet::detail {

/// A composite's results, in terms of other operations.
std::vector<Tensor> decomposed(const Op& composite, Operands in);
/// Traces that. The graph has an input for each operand, and an output for each result.
Graph decompose(const Op& composite, std::span<const TensorSpec> operands);

Tensor decomposition(const Softmax& op, Operands in);
Tensor decomposition(const Norm& op, Operands in);
Tensor decomposition(const Resize& op, Operands in);
Tensor decomposition(const Attention& op, Operands in);
Tensor decomposition(const ConvWeightGradient& op, Operands in);
Tensor decomposition(const PoolPosition& op, Operands in);
Tensor decomposition(const Unpool& op, Operands in);
std::vector<Tensor> decomposition(const AttentionGradient& op, Operands in);

/// What a norm that takes its own statistics is made of. A group norm's channels are two axes here.
struct NormParts {
  NormParts(const Norm& op, Operands in);

  Axes over;
  Tensor centred;
  Tensor inverse_deviation;
  Tensor scale;  ///< These two may be undefined.
  Tensor bias;
};

/// The type that statistics of `dtype` are worked out in.
inline DType statistics_type(DType dtype) { return is_floating(dtype) ? compute_type(dtype) : DType::f64; }

/// The sum over `axes`, which are kept. It is never 16-bit.
inline Tensor wide_sum(const Tensor& x, const Axes& axes) {
  return dispatch(Reduce{Reduction::sum, axes, statistics_type(x.dtype())}, {x});
}
/// The same, divided by their count less `correction`.
Tensor wide_mean(const Tensor& x, const Axes& axes, double correction = 0);

}  // namespace rabbet::detail
