// The operations of views.h that copy.
#include <algorithm>

#include "api/dispatch.h"
#include "api/numbers.h"
#include "rabbet/views.h"

namespace rabbet {

using namespace detail;

namespace {

/// Adds axes of size 1 in front.
Tensor with_rank(const Tensor& x, int64_t rank) {
  Sizes shape = followed_shape(x);
  shape.insert(shape.begin(), std::max<int64_t>(rank - x.rank(), 0), 1);
  return reshape_to(x, shape);
}

}  // namespace

Tensor concat(const std::vector<Tensor>& parts, int64_t axis) {
  if (parts.empty()) fail("concat: there are no parts");
  axis = normalize_axis("concat", axis, parts[0].rank());
  DType dtype = DType::boolean;
  for (const Tensor& part : parts) dtype = promote(dtype, part.dtype());

  // A kernel's parameters are limited, so many parts are joined as a tree.
  constexpr size_t most_parts = 16;
  std::vector<Tensor> operands;
  const size_t layerseach = ceil_div(parts.size(), most_parts);
  for (auto first = parts.begin(); first != parts.end();) {
    const auto last = first + std::min<int64_t>(static_cast<int64_t>(layerseach), parts.end() - first);
    operands.push_back(cast(last - first == 1 ? *first : concat({first, last}, axis), dtype));
    first = last;
  }
  return dispatch(Concat{axis}, Operands(operands));
}

Tensor stack(const std::vector<Tensor>& parts, int64_t axis) {
  if (parts.empty()) fail("stack: there are no parts");
  axis = normalize_axis("stack", axis, parts[0].rank() + 1);
  std::vector<Tensor> layers;
  for (const Tensor& part : parts) {
    if (followed_shape(part) != followed_shape(parts[0]))
      fail("stack: shapes ", parts[0].shape(), " and ", part.shape(), " differ");
    layers.push_back(unsqueeze(part, axis));
  }
  return concat(layers, axis);
}

Tensor pad(const Tensor& x, const std::vector<int64_t>& before, const std::vector<int64_t>& after,
           const PadOptions& options) {
  if (std::ssize(before) != x.rank() || std::ssize(after) != x.rank())
    fail("pad: ", before, " and ", after, " need one count for each axis of ", x.shape());
  Pad op{before, after, options.mode};
  Tensor kept = x;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Size size = followed_dim(x, axis);
    if (std::max(before[axis], after[axis]) > int64_t{1} << 56)
      fail("pad: ", before, " and ", after, " add too many elements");
    const Size start = std::clamp<Size>(-before[axis], 0, size + 1);
    const Size stop = size + std::clamp<Size>(after[axis], -size - 1, 0);
    if (start > stop) fail("pad: ", before, " and ", after, " crop more than axis ", axis, " of ", x.shape(), " holds");
    if (stop - start < size) kept = slice_between(kept, axis, start, stop);
    op.before[axis] = std::max<int64_t>(before[axis], 0);
    op.after[axis] = std::max<int64_t>(after[axis], 0);
  }
  return dispatch(op, {kept, fill_value("pad", options.value, x.dtype())});
}

Tensor take(const Tensor& x, const Tensor& indices, int64_t axis) {
  axis = normalize_axis("take", axis, x.rank());
  if (indices.rank() == 0) return squeeze(take(x, unsqueeze(indices, 0), axis), axis);
  // Both operands get the result's rank, so that no reshape stands between the gather and what it could fuse with.
  Sizes table = followed_shape(x);
  table.insert(table.begin() + axis, indices.rank() - 1, 1);
  Sizes along(table.size(), 1);
  std::ranges::copy(followed_shape(indices), along.begin() + axis);
  return dispatch(Gather{axis + indices.rank() - 1}, {reshape_to(x, table), reshape_to(indices, along)});
}

Tensor gather(const Tensor& x, const Tensor& indices, int64_t axis) {
  return dispatch(Gather{normalize_axis("gather", axis, x.rank())}, {x, indices});
}

Tensor scatter(const Tensor& x, const Tensor& indices, const Tensor& updates, int64_t axis, ScatterMode mode) {
  return dispatch(Scatter{normalize_axis("scatter", axis, x.rank()), mode},
                  {x, indices, with_rank(cast(updates, x.dtype()), x.rank())});
}

}  // namespace rabbet
