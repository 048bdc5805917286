// The operations that take or give sizes, for code that is to serve a range of lengths.
// Tensor::shape and its kin pin what they read. Outside such a trace, a Size is just its number.
#pragma once

#include <optional>

#include "graph/size.h"
#include "rabbet/tensor.h"

namespace rabbet::detail {

Sizes followed_shape(const Tensor& x);
Size followed_dim(const Tensor& x, std::int64_t axis);
/// Whether `x` can be broadcast to the shape of `target`.
bool broadcasts_to(const Tensor& x, const Tensor& target);
/// For messages.
TensorSpec example_spec(const Tensor& x);

Tensor reshape_to(const Tensor& x, Sizes shape);
Tensor expand_to(const Tensor& x, const Sizes& shape);
Tensor slice_between(const Tensor& x, std::int64_t axis, const std::optional<Size>& start,
                     const std::optional<Size>& stop, std::int64_t step = 1);
Tensor select_at(const Tensor& x, std::int64_t axis, const Size& index);
std::vector<Tensor> split_into(const Tensor& x, const Sizes& sizes, std::int64_t axis);
/// 0, 1, ... count - 1, as i64.
Tensor count_to(const Size& count);

/// An i64 tensor of these values, in row-major order.
Tensor tensor_of(const Sizes& values, const Shape& shape = {});
/// The values of a tensor of integers. It throws as Tensor::to_vector does.
Sizes sizes_in(const Tensor& x);
/// Whether its values are sizes, some of which vary.
bool holds_lengths(const Tensor& x);

/// Whether the trace may go on as if all of these booleans were true. A call checks them afterwards, and is run again
/// under a trace that gets false here if they were not. For a faster form that is harmless when it is wrong.
bool assume(const Tensor& condition);

}  // namespace rabbet::detail
