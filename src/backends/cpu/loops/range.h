#pragma once

#include <algorithm>

#include "core/shapes.h"

namespace rabbet::detail::cpu {

/// A half-open range of integers.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t size() const { return end - begin; }
};

/// The i below `count` for which start + i * step lies in [0, limit). The step is not negative.
inline Range inside(int64_t start, int64_t step, int64_t count, int64_t limit) {
  if (start >= 0 && start + (count - 1) * step < limit) return {0, count};
  if (step == 0 || start >= limit) return {};
  const int64_t end = std::min(count, ceil_div(limit - start, step));
  return {start < 0 ? std::min(end, ceil_div(-start, step)) : 0, end};
}

/// One of `parts` nearly equal parts of [0, count).
inline Range part_of(int64_t count, int64_t parts, int64_t part) {
  return {count * part / parts, count * (part + 1) / parts};
}

}  // namespace rabbet::detail::cpu
