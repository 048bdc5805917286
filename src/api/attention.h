#pragma once

#include "rabbet/tensor.h"

namespace rabbet::detail {

struct AttentionGradient;

/// softmax(q @ k^T * scale + bias) @ v, in the type of q. The bias may be undefined, or have fewer axes.
Tensor biased_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias, double scale);

/// That softmax again, with zeros for a query that sees no key.
Tensor attention_weights(const Tensor& q, const Tensor& k, const Tensor& bias, const AttentionGradient& op);
/// The gradient of the softmax's operand, from that of attention's result.
Tensor attention_score_gradient(const Tensor& weights, const Tensor& v, const Tensor& gradient);

}  // namespace rabbet::detail
