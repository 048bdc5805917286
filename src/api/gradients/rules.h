// The gradient of each primitive and composite, in terms of other operations. So gradients have gradients too.
#pragma once

#include <functional>
#include <vector>

#include "api/composites.h"

namespace rabbet::detail {

using Tensors = std::vector<Tensor>;

/// One operation, as the backward pass meets it.
struct Pullback {
  Tensors in;
  Tensors results;
  Tensors cotangents;               ///< By result. Of several, some may be undefined.
  std::vector<bool> wanted;         ///< By operand: whether its gradient leads anywhere.
  std::vector<bool> is_transposed;  ///< By operand: whether it is another value's transposition.

  const Tensor& y() const { return results[0]; }
  /// With the result's shape. For an elementwise operation it may be smaller, and broadcast to that.
  const Tensor& dy() const { return cotangents[0]; }
};

// A rule gives each operand's gradient in any float type, or leaves it out or undefined if it is zero. The backward
// pass sums it over the axes along which the operand was broadcast.

// In elementwise_rules.cpp.
Tensors vjp_rule(const Elementwise& op, const Pullback& at);

// In movement_rules.cpp. Slices are gathered by the backward pass itself.
Tensors vjp_rule(const Reduce& op, const Pullback& at);
Tensors vjp_rule(const Scan& op, const Pullback& at);
Tensors vjp_rule(const Reshape& op, const Pullback& at);
Tensors vjp_rule(const Permute& op, const Pullback& at);
Tensors vjp_rule(const Broadcast& op, const Pullback& at);
Tensors vjp_rule(const Gather& op, const Pullback& at);
Tensors vjp_rule(const Scatter& op, const Pullback& at);
Tensors vjp_rule(const Concat& op, const Pullback& at);
Tensors vjp_rule(const Pad& op, const Pullback& at);

/// The gradient of a slice.
struct SliceGradient {
  Slice slice;
  Tensor values;
};
/// That of a value from those of its slices. Slices that lie side by side are joined, and not added.
Tensor joined_slices(std::vector<SliceGradient> parts, const Shape& shape);

// In window_rules.cpp.
Tensors vjp_rule(const Conv& op, const Pullback& at);
Tensors vjp_rule(const Pool& op, const Pullback& at);

// In layer_rules.cpp.
Tensors vjp_rule(const Softmax& op, const Pullback& at);
Tensors vjp_rule(const Norm& op, const Pullback& at);
Tensors vjp_rule(const Attention& op, const Pullback& at);
Tensors vjp_rule(const Recurrence& op, const Pullback& at);

// In linalg_rules.cpp.
Tensors vjp_rule(const MatMul& op, const Pullback& at);
Tensors vjp_rule(const Fft& op, const Pullback& at);
Tensors vjp_rule(const SvdOp& op, const Pullback& at);

/// The rule of an operation that `body` spells out.
Tensors vjp_through(const std::function<Tensors(Operands)>& body, const Pullback& at);
/// The gradients of `primals`, which are identities in the current trace. One that is zero is undefined.
Tensors backward(Operands primals, Operands results, Operands cotangents);

/// Zeros that take no memory.
Tensor broadcast_zeros(const Shape& shape, DType dtype);

}  // namespace rabbet::detail
