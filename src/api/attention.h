#pragma once

#include "rabbet/tensor.h"

namespace rabbet::detail {

/// softmax(q @ k^T * scale + bias) @ v, in the type of q. The bias may be undefined, or have fewer axes.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias, double scale);

}  // namespace rabbet::detail
