// Arithmetic on shapes and strides.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "rabbet/shape.h"

namespace rabbet::detail {

using std::int64_t;
using std::size_t;

constexpr size_t max_rank = 32;

template <class T>
constexpr T ceil_div(T a, std::type_identity_t<T> b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, std::type_identity_t<T> b) {
  return ceil_div(a, b) * b;
}

template <class Range, class T, class Projection = std::identity>
bool contains(const Range& range, const T& value, Projection projection = {}) {
  return std::ranges::find(range, value, projection) != std::ranges::end(range);
}

int64_t element_count(std::span<const int64_t> shape);
inline size_t byte_count(const TensorSpec& spec) { return element_count(spec.shape) * size_of(spec.dtype); }
/// Throws unless a tensor can have this shape: no negative size, not too many axes or elements.
void check_shape(std::string_view operation, const Shape& shape);

/// Resolves a negative axis, or throws.
int64_t normalize_axis(std::string_view operation, int64_t axis, size_t rank);
/// The same, sorted. A repeated axis is an error, and no axes means all.
Axes normalize_axes(std::string_view operation, const Axes& axes, size_t rank);

std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b);
/// The strides of a tensor as seen from the shape that it broadcasts to. Axes of size 1 get 0.
Strides broadcast_strides(const Shape& shape, const Strides& strides, size_t rank);

template <class T>
std::vector<T> permuted(const std::vector<T>& values, const Axes& order) {
  std::vector<T> result;
  result.reserve(order.size());
  for (const int64_t axis : order) result.push_back(values[axis]);
  return result;
}
Axes inverse_order(const Axes& order);

// An order lists axes from the outermost in memory to the innermost.
Axes row_major_order(size_t rank);
Axes channels_last_order(size_t rank);
Axes memory_order(const Shape& shape, const Strides& strides);

Strides dense_strides(const Shape& shape, const Axes& order);
Strides row_major_strides(const Shape& shape);
Strides channels_last_strides(const Shape& shape);

/// Whether both reach the same elements: the stride of an axis of size 1 does not matter.
bool same_layout(const Shape& shape, const Strides& a, const Strides& b);
bool is_row_major(const Shape& shape, const Strides& strides);
bool is_channels_last(const Shape& shape, const Strides& strides);
/// Without gaps or overlap, in any order of axes.
bool is_dense(const Shape& shape, const Strides& strides);
/// False only if no two indices can reach the same element.
bool may_overlap_itself(const Shape& shape, const Strides& strides);

/// The strides that show the same elements under another shape, if there are any.
std::optional<Strides> reshape_strides(const Shape& shape, const Strides& strides, const Shape& new_shape);

/// The widest memory access that a kernel makes. More alignment than this gains nothing.
constexpr int vector_bytes = 16;

/// The offsets that a layout reaches, from its first element: [begin, end).
struct Extent {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t size() const { return end - begin; }
  /// The bytes to allocate ahead of the first element, for it to be aligned and for reversed axes to have room.
  size_t lead(size_t element, size_t alignment = vector_bytes) const { return round_up(-begin * element, alignment); }
};
Extent extent_of(const Shape& shape, const Strides& strides);

/// The largest power of two, up to vector_bytes, that divides an address or an offset.
inline int alignment_of(std::uintptr_t address) { return 1 << __builtin_ctzll(address | vector_bytes); }

/// A loop nest over several operands at once, outermost axis first.
struct LoopNest {
  Shape sizes;
  std::vector<Strides> strides;  ///< One list for each operand.
};

/// Walks `axes` of `shape` in the given order, with axes of size 1 dropped and neighbours merged where every operand
/// allows it. At least one axis remains.
LoopNest coalesce(const Shape& shape, const Axes& axes, const std::vector<Strides>& operands);

/// Steps a row-major index. Returns false when it wraps around to zeros.
inline bool next_index(std::span<int64_t> index, std::span<const int64_t> shape) {
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (++index[axis] < shape[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

}  // namespace rabbet::detail
