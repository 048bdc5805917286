#pragma once

#include <functional>
#include <span>
#include <vector>

#include "rabbet/tensor.h"

namespace rabbet::detail {

/// One unit's new states, from elementwise operations on single numbers. Each is computed, or is that same state.
using Cell = std::function<std::vector<Tensor>(std::span<const Tensor> inputs, std::span<const Tensor> sums,
                                               std::span<const Tensor> states)>;

/// See Recurrence in graph/ops.h. There is at least one step.
Tensor recur(const Cell& cell, const Tensor& inputs, const Tensor& weights, const Tensor& states, const Tensor& lengths,
             bool backward);

}  // namespace rabbet::detail
