#include "rabbet/views.h"

#include <algorithm>
#include <numeric>

#include "api/dispatch.h"
#include "api/trace.h"

namespace rabbet {

using namespace detail;

namespace {

/// A traced value has no layout yet, so the wish goes into the graph.
Tensor laid_out(const Tensor& x, Strides (*strides_for)(const Shape&)) {
  const TensorImpl& own = header_of(x);
  const Strides strides = strides_for(own.shape);
  const bool already = Trace::current() == nullptr && same_layout(own.shape, own.strides, strides);
  return already ? x : copy_with_strides(x, strides);
}

/// The caller has checked the range.
Tensor rows_of(const Tensor& x, int64_t axis, const Size& start, const Size& count, int64_t step = 1) {
  Sizes shape = followed_shape(x);
  shape[axis] = count;
  return dispatch(Slice{axis, start.example(), count.example(), step}, x, {std::move(shape), start});
}

}  // namespace

Tensor detail::reshape_to(const Tensor& x, Sizes shape) {
  const auto is_unknown = [](const Size& size) { return size == -1; };
  if (const auto unknown = std::ranges::find_if(shape, is_unknown); unknown != shape.end()) {
    const Shape asked = examples_of(shape);
    if (std::ranges::count_if(shape, is_unknown) > 1) fail("reshape: only one size of ", asked, " may be -1");
    *unknown = 1;
    check_shape("reshape", examples_of(shape));
    const Size known = product_of(shape);
    const Size all = product_of(followed_shape(x));
    if (known == 0 || all % known != 0) fail("reshape: no size for the -1 makes ", asked, " hold ", x.shape());
    *unknown = all / known;
  }
  const Reshape op{examples_of(shape)};
  return dispatch(op, x, {std::move(shape)});
}

Tensor detail::expand_to(const Tensor& x, const Sizes& shape) {
  return dispatch(Broadcast{examples_of(shape)}, x, {shape});
}

Tensor detail::slice_between(const Tensor& x, int64_t axis, const std::optional<Size>& start,
                             const std::optional<Size>& stop, int64_t step) {
  axis = normalize_axis("slice", axis, x.rank());
  if (step == 0) fail("slice: the step is 0");
  const Size size = followed_dim(x, axis);
  // A longer one means the same, and could overflow.
  if (step > 1 || step < -1) step = std::clamp<Size>(step, -size - 1, size + 1).pinned();
  const Size low = step > 0 ? 0 : -1;
  const Size high = size + low;
  const auto resolve = [&](const Size& position) {
    if (position >= 0) return std::min(position, high);
    return position < low - size ? low : position + size;
  };
  const Size first = start ? resolve(*start) : step > 0 ? low : high;
  const Size end = stop ? resolve(*stop) : step > 0 ? high : low;
  const Size span = std::max<Size>(step > 0 ? end - first : first - end, 0);
  return rows_of(x, axis, first, (span + std::abs(step) - 1) / std::abs(step), step);
}

Tensor detail::select_at(const Tensor& x, int64_t axis, const Size& index) {
  axis = normalize_axis("select", axis, x.rank());
  const Size size = followed_dim(x, axis);
  if (index < -size || index >= size)
    fail("select: index ", index.example(), " is out of range for axis ", axis, " of ", x.shape());
  return squeeze(rows_of(x, axis, index < 0 ? index + size : index, 1), axis);
}

std::vector<Tensor> detail::split_into(const Tensor& x, const Sizes& sizes, int64_t axis) {
  axis = normalize_axis("split", axis, x.rank());
  const Size total = followed_dim(x, axis);
  if (std::ranges::any_of(sizes, [&](const Size& size) { return size < 0 || size > total; }) ||
      std::accumulate(sizes.begin(), sizes.end(), Size()) != total) {
    fail("split: sizes ", examples_of(sizes), " must add up to axis ", axis, " of ", x.shape());
  }
  std::vector<Tensor> parts;
  Size start = 0;
  for (const Size& size : sizes) {
    parts.push_back(rows_of(x, axis, start, size));
    start = start + size;
  }
  return parts;
}

Tensor reshape(const Tensor& x, const Shape& shape) { return reshape_to(x, as_sizes(shape)); }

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
  Sizes shape = followed_shape(x);
  if (shape[axis] != 1) fail("squeeze: axis ", axis, " of ", x.shape(), " does not have size 1");
  shape.erase(shape.begin() + axis);
  return reshape_to(x, std::move(shape));
}

Tensor unsqueeze(const Tensor& x, int64_t axis) {
  Sizes shape = followed_shape(x);
  shape.insert(shape.begin() + normalize_axis("unsqueeze", axis, shape.size() + 1), 1);
  return reshape_to(x, std::move(shape));
}

Tensor slice(const Tensor& x, int64_t axis, std::optional<int64_t> start, std::optional<int64_t> stop, int64_t step) {
  Tensor part = slice_between(x, axis, start, stop, step);
  // A whole axis takes no view, so that a compiled function may write to it.
  if (header_of(x).is_traced() && step == 1 && followed_dim(part, axis) == followed_dim(x, axis)) return x;
  return part;
}

Tensor select(const Tensor& x, int64_t axis, int64_t index) { return select_at(x, axis, index); }

Tensor flip(const Tensor& x, int64_t axis) { return slice(x, normalize_axis("flip", axis, x.rank()), {}, {}, -1); }

std::vector<Tensor> split(const Tensor& x, const std::vector<int64_t>& sizes, int64_t axis) {
  return split_into(x, as_sizes(sizes), axis);
}

Tensor clone(const Tensor& x) { return copy_with_strides(x, row_major_strides(header_of(x).shape)); }
Tensor contiguous(const Tensor& x) { return laid_out(x, row_major_strides); }
Tensor channels_last(const Tensor& x) { return laid_out(x, channels_last_strides); }

}  // namespace rabbet
