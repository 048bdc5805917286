#include "core/shapes.h"

#include <cstdlib>
#include <numeric>

#include "core/text.h"

namespace rabbet {

std::string to_string(const Shape& shape) { return "[" + detail::join(shape, ",") + "]"; }
std::string to_string(const TensorSpec& spec) { return to_string(spec.dtype) + to_string(spec.shape); }

namespace detail {

int64_t element_count(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

void check_shape(std::string_view operation, const Shape& shape) {
  if (shape.size() > max_rank) fail(operation, ": ", shape, " has more than ", max_rank, " axes");
  // Leaves room to count bytes, and to add offsets, without overflow.
  constexpr int64_t max_elements = int64_t{1} << 56;
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0) fail(operation, ": ", shape, " has a negative size");
    if (__builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count) || count > max_elements)
      fail(operation, ": ", shape, " has too many elements");
  }
}

int64_t normalize_axis(std::string_view operation, int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count) fail(operation, ": axis ", axis, " is out of range for rank ", rank);
  return axis < 0 ? axis + count : axis;
}

Axes normalize_axes(std::string_view operation, const Axes& axes, size_t rank) {
  if (axes.empty()) return row_major_order(rank);
  Axes result;
  for (const int64_t axis : axes) result.push_back(normalize_axis(operation, axis, rank));
  std::ranges::sort(result);
  if (std::ranges::adjacent_find(result) != result.end()) fail(operation, ": axes ", axes, " name one axis twice");
  return result;
}

std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Shape result = a;
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& size = result[a.size() - b.size() + i];
    if (size == 1) size = b[i];
    if (b[i] != 1 && b[i] != size) return std::nullopt;
  }
  return result;
}

Strides broadcast_strides(const Shape& shape, const Strides& strides, size_t rank) {
  Strides result(rank, 0);
  for (size_t i = 0; i < shape.size(); ++i) result[rank - shape.size() + i] = shape[i] == 1 ? 0 : strides[i];
  return result;
}

Axes inverse_order(const Axes& order) {
  Axes inverse(order.size());
  for (size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<int64_t>(i);
  return inverse;
}

Axes row_major_order(size_t rank) {
  Axes order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Axes channels_last_order(size_t rank) {
  Axes order = row_major_order(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Axes memory_order(const Shape& shape, const Strides& strides) {
  // Axes that take no steps keep their places; the others are sorted among themselves.
  Axes places;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != 0) places.push_back(static_cast<int64_t>(axis));
  }
  Axes sorted = places;
  std::ranges::stable_sort(sorted, std::greater{}, [&](int64_t axis) { return std::abs(strides[axis]); });
  Axes order = row_major_order(shape.size());
  for (size_t i = 0; i < places.size(); ++i) order[places[i]] = sorted[i];
  return order;
}

Strides dense_strides(const Shape& shape, const Axes& order) {
  Strides strides(shape.size());
  int64_t step = 1;
  for (size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = step;
    step *= std::max<int64_t>(shape[order[i]], 1);
  }
  return strides;
}

Strides row_major_strides(const Shape& shape) { return dense_strides(shape, row_major_order(shape.size())); }
Strides channels_last_strides(const Shape& shape) { return dense_strides(shape, channels_last_order(shape.size())); }

bool same_layout(const Shape& shape, const Strides& a, const Strides& b) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && a[axis] != b[axis]) return element_count(shape) == 0;
  }
  return true;
}

bool is_row_major(const Shape& shape, const Strides& strides) {
  return same_layout(shape, strides, row_major_strides(shape));
}

bool is_channels_last(const Shape& shape, const Strides& strides) {
  return same_layout(shape, strides, channels_last_strides(shape));
}

bool is_dense(const Shape& shape, const Strides& strides) {
  return same_layout(shape, strides, dense_strides(shape, memory_order(shape, strides)));
}

bool may_overlap_itself(const Shape& shape, const Strides& strides) {
  if (element_count(shape) == 0) return false;
  const Axes order = memory_order(shape, strides);
  int64_t reach = 0;
  for (size_t i = order.size(); i-- > 0;) {
    const int64_t size = shape[order[i]];
    const int64_t step = std::abs(strides[order[i]]);
    if (size > 1 && step <= reach) return true;
    reach += (size - 1) * step;
  }
  return false;
}

std::optional<Strides> reshape_strides(const Shape& shape, const Strides& strides, const Shape& new_shape) {
  if (element_count(shape) <= 1) return row_major_strides(new_shape);
  // Each new axis must lie within one evenly spaced run of the old layout.
  const LoopNest runs = coalesce(shape, row_major_order(shape.size()), {strides});
  Strides result(new_shape.size());
  size_t run = runs.sizes.size() - 1;
  int64_t covered = 1;
  for (size_t axis = new_shape.size(); axis-- > 0;) {
    if (covered == runs.sizes[run] && run > 0) {
      --run;
      covered = 1;
    }
    result[axis] = runs.strides[0][run] * covered;
    covered *= new_shape[axis];
    if (runs.sizes[run] % covered != 0) return std::nullopt;
  }
  return result;
}

Extent extent_of(const Shape& shape, const Strides& strides) {
  Extent extent{0, 1};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) return {};
    (strides[axis] < 0 ? extent.begin : extent.end) += (shape[axis] - 1) * strides[axis];
  }
  return extent;
}

LoopNest coalesce(const Shape& shape, const Axes& axes, const std::vector<Strides>& operands) {
  LoopNest nest{{}, std::vector<Strides>(operands.size())};
  for (const int64_t axis : axes) {
    if (shape[axis] == 1) continue;
    bool merges = !nest.sizes.empty();
    for (size_t i = 0; merges && i < operands.size(); ++i)
      merges = nest.strides[i].back() == operands[i][axis] * shape[axis];
    if (!merges) {
      nest.sizes.push_back(1);
      for (Strides& strides : nest.strides) strides.push_back(0);
    }
    nest.sizes.back() *= shape[axis];
    for (size_t i = 0; i < operands.size(); ++i) nest.strides[i].back() = operands[i][axis];
  }
  if (nest.sizes.empty()) return {{1}, std::vector<Strides>(operands.size(), Strides{0})};
  return nest;
}

}  // namespace detail
}  // namespace rabbet
