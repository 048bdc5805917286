// Operations that rearrange elements.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "rabbet/tensor.h"

namespace rabbet {

// Views share their operand's memory.

/// One size may be -1. Copies only if the strides allow no view.
Tensor reshape(const Tensor& x, const Shape& shape);
/// Axis i of the result is axis `order[i]` of x.
Tensor permute(const Tensor& x, const Axes& order);
/// Swaps two axes.
Tensor transpose(const Tensor& x, std::int64_t a = -2, std::int64_t b = -1);
Tensor broadcast_to(const Tensor& x, const Shape& shape);
/// Removes an axis of size 1.
Tensor squeeze(const Tensor& x, std::int64_t axis);
/// Adds an axis of size 1, at position `axis` of the result.
Tensor unsqueeze(const Tensor& x, std::int64_t axis);
/// Python's `x[start:stop:step]` along one axis: negative positions count from the end, and both are clamped.
Tensor slice(const Tensor& x, std::int64_t axis, std::optional<std::int64_t> start, std::optional<std::int64_t> stop,
             std::int64_t step = 1);
/// The position `index` of an axis, without that axis.
Tensor select(const Tensor& x, std::int64_t axis, std::int64_t index);
Tensor flip(const Tensor& x, std::int64_t axis);
/// Consecutive parts whose sizes add up to the axis.
std::vector<Tensor> split(const Tensor& x, const std::vector<std::int64_t>& sizes, std::int64_t axis = 0);

// The rest copy.

/// A row-major copy.
Tensor clone(const Tensor& x);
/// `x` itself if it is row-major, else a copy that is. Inside `compile` this and the next always give a new value.
Tensor contiguous(const Tensor& x);
/// The same shape and values, stored with axis 1 innermost. Data shaped NHWC needs only `permute(x, {0, 3, 1, 2})`.
Tensor channels_last(const Tensor& x);

Tensor concat(const std::vector<Tensor>& parts, std::int64_t axis = 0);
/// Joins along a new axis.
Tensor stack(const std::vector<Tensor>& parts, std::int64_t axis = 0);

enum class PadMode : std::uint8_t { constant, edge, reflect, wrap };

struct PadOptions {
  PadMode mode = PadMode::constant;
  Scalar value = 0;
};

/// `before` and `after` hold one count for each axis. A negative count crops.
Tensor pad(const Tensor& x, const std::vector<std::int64_t>& before, const std::vector<std::int64_t>& after,
           const PadOptions& options = {});

// Negative indices count from the end. One out of range is an error, on a GPU when the result is next waited on.

/// NumPy's `take`: the axis is replaced by the shape of `indices`.
Tensor take(const Tensor& x, const Tensor& indices, std::int64_t axis = 0);
/// NumPy's `take_along_axis`: both have one rank, and their other axes broadcast.
Tensor gather(const Tensor& x, const Tensor& indices, std::int64_t axis);

enum class ScatterMode : std::uint8_t { replace, add, multiply, minimum, maximum };

/// A copy of `x` with each update applied where `gather` would read it. `indices` and `updates` broadcast over the
/// other axes of `x`. Repeated indices apply in order, so the last one wins under `replace`.
/// The updates are first cast to the type of `x`.
Tensor scatter(const Tensor& x, const Tensor& indices, const Tensor& updates, std::int64_t axis,
               ScatterMode mode = ScatterMode::replace);

}  // namespace rabbet
