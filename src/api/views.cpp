#include "rabbet/views.h"

#include <algorithm>
#include <numeric>

#include "api/dispatch.h"
#include "api/trace.h"

namespace rabbet {

using namespace detail;

namespace {

/// A traced value has no layout yet, so the wish goes into the graph.
Tensor laid_out(const Tensor& x, const Strides& strides) {
  const bool already = Trace::current() == nullptr && same_layout(x.shape(), x.strides(), strides);
  return already ? x : copy_with_strides(x, strides);
}

}  // namespace

Tensor reshape(const Tensor& x, const Shape& shape) {
  Shape resolved = shape;
  if (const auto unknown = std::ranges::find(resolved, -1); unknown != resolved.end()) {
    if (std::ranges::count(shape, -1) > 1) fail("reshape: only one size of ", shape, " may be -1");
    *unknown = 1;
    check_shape("reshape", resolved);
    const int64_t known = element_count(resolved);
    if (known == 0 || x.size() % known != 0) fail("reshape: no size for the -1 makes ", shape, " hold ", x.shape());
    *unknown = x.size() / known;
  }
  return dispatch(Reshape{std::move(resolved)}, {x});
}

Tensor permute(const Tensor& x, const Axes& order) {
  Axes axes = order;
  for (int64_t& axis : axes) axis = normalize_axis("permute", axis, x.rank());
  return dispatch(Permute{std::move(axes)}, {x});
}

Tensor transpose(const Tensor& x, int64_t a, int64_t b) {
  Axes order = row_major_order(x.rank());
  std::swap(order[normalize_axis("transpose", a, x.rank())], order[normalize_axis("transpose", b, x.rank())]);
  return dispatch(Permute{std::move(order)}, {x});
}

Tensor broadcast_to(const Tensor& x, const Shape& shape) { return dispatch(Broadcast{shape}, {x}); }

Tensor squeeze(const Tensor& x, int64_t axis) {
  axis = normalize_axis("squeeze", axis, x.rank());
  Shape shape = x.shape();
  if (shape[axis] != 1) fail("squeeze: axis ", axis, " of ", shape, " does not have size 1");
  shape.erase(shape.begin() + axis);
  return reshape(x, shape);
}

Tensor unsqueeze(const Tensor& x, int64_t axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + normalize_axis("unsqueeze", axis, shape.size() + 1), 1);
  return reshape(x, shape);
}

Tensor slice(const Tensor& x, int64_t axis, std::optional<int64_t> start, std::optional<int64_t> stop, int64_t step) {
  axis = normalize_axis("slice", axis, x.rank());
  if (step == 0) fail("slice: the step is 0");
  const int64_t size = x.shape()[axis];
  step = std::clamp(step, -size - 1, size + 1);  // a longer one means the same, and could overflow
  const int64_t low = step > 0 ? 0 : -1;
  const int64_t high = size + low;
  const auto resolve = [&](int64_t position) {
    return std::clamp(position < 0 ? position + size : position, low, high);
  };
  const int64_t first = start ? resolve(*start) : step > 0 ? low : high;
  const int64_t end = stop ? resolve(*stop) : step > 0 ? high : low;
  const int64_t count = ceil_div(std::max<int64_t>(step > 0 ? end - first : first - end, 0), std::abs(step));
  return dispatch(Slice{axis, first, count, step}, {x});
}

Tensor select(const Tensor& x, int64_t axis, int64_t index) {
  axis = normalize_axis("select", axis, x.rank());
  const int64_t size = x.shape()[axis];
  if (index < -size || index >= size)
    fail("select: index ", index, " is out of range for axis ", axis, " of ", x.shape());
  return squeeze(dispatch(Slice{axis, index < 0 ? index + size : index, 1}, {x}), axis);
}

Tensor flip(const Tensor& x, int64_t axis) { return slice(x, normalize_axis("flip", axis, x.rank()), {}, {}, -1); }

std::vector<Tensor> split(const Tensor& x, const std::vector<int64_t>& sizes, int64_t axis) {
  axis = normalize_axis("split", axis, x.rank());
  const int64_t total = x.shape()[axis];
  if (std::ranges::any_of(sizes, [&](int64_t size) { return size < 0 || size > total; }) ||
      std::reduce(sizes.begin(), sizes.end()) != total) {
    fail("split: sizes ", sizes, " must add up to axis ", axis, " of ", x.shape());
  }
  std::vector<Tensor> parts;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    parts.push_back(dispatch(Slice{axis, start, size}, {x}));
    start += size;
  }
  return parts;
}

Tensor clone(const Tensor& x) { return copy_with_strides(x, row_major_strides(x.shape())); }
Tensor contiguous(const Tensor& x) { return laid_out(x, row_major_strides(x.shape())); }
Tensor channels_last(const Tensor& x) { return laid_out(x, channels_last_strides(x.shape())); }

}  // namespace rabbet
