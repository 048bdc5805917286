// Operators whose data decides how many results there are.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>

#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {
namespace {

/// The row-major positions of the values that are not 0. Only their count comes to the host.
Tensor true_positions(const Tensor& x) {
  const Tensor mask = reshape_to(cast(x, DType::boolean), {product_of(followed_shape(x))});
  const auto count = sum(mask).item<std::int64_t>();
  return slice(argsort(cast(mask, DType::u8), {.descending = true}), 0, 0, count);
}

Outputs trace_non_zero(Call& call) {
  const Tensor& x = call.input(0);
  const Tensor positions = true_positions(x);
  if (x.rank() == 0 || positions.size() == 0) return zeros({x.rank(), positions.size()}, DType::i64);
  if (x.rank() == 1) return unsqueeze(positions, 0);
  Integers strides(x.rank());
  std::exclusive_scan(x.shape().rbegin(), x.shape().rend(), strides.rbegin(), std::int64_t{1}, std::multiplies{});
  return floor_divide(positions, unsqueeze(list_tensor(strides), 1)) % unsqueeze(list_tensor(x.shape()), 1);
}

Outputs trace_compress(Call& call) {
  const std::optional<std::int64_t> axis = call.find<std::int64_t>("axis");
  const Tensor x = axis ? call.input(0) : reshape(call.input(0), {call.input(0).size()});
  if (call.input(1).rank() != 1) fail("its condition {} should have one axis", to_string(call.input(1).shape()));
  return take(x, true_positions(slice(call.input(1), 0, 0, x.dim(axis.value_or(0)))), axis.value_or(0));
}

/// The positions of a matrix's equal rows, in the rows' sorted order. NaN comes last, and equals itself.
template <class T>
std::vector<Integers> equal_rows(const Tensor& matrix) {
  const std::vector<T> values = matrix.to_vector<T>();
  const std::int64_t width = matrix.dim(1);
  const auto precedes = [&](std::int64_t a, std::int64_t b) {
    const auto row = [&](std::int64_t position) { return std::span(values).subspan(position * width, width); };
    return std::ranges::lexicographical_compare(row(a), row(b),
                                                [](T x, T y) { return x < y || (!std::isnan(x) && std::isnan(y)); });
  };
  Integers order = axis_range(0, matrix.dim(0));
  std::ranges::stable_sort(order, precedes);
  std::vector<Integers> groups;
  for (const std::int64_t position : order) {
    if (groups.empty() || precedes(groups.back().front(), position)) groups.emplace_back();
    groups.back().push_back(position);
  }
  return groups;
}

Outputs trace_unique(Call& call) {
  const std::optional<std::int64_t> given_axis = call.find<std::int64_t>("axis");
  const Tensor x = given_axis ? call.input(0) : reshape(call.input(0), {call.input(0).size()});
  const std::int64_t axis = normal_axis(given_axis.value_or(0), x.rank());
  Axes order = axis_range(0, x.rank());
  std::rotate(order.begin(), order.begin() + axis, order.begin() + axis + 1);
  expect_within_limit(call, {x.dim(axis)}, DType::i64, "inverse indices");
  const Tensor rows = flatten_at(permute(x, order), 1);
  std::vector<Integers> groups = is_floating(x.dtype())    ? equal_rows<double>(rows)
                                 : x.dtype() == DType::u64 ? equal_rows<std::uint64_t>(rows)
                                                           : equal_rows<std::int64_t>(rows);
  if (!call.flag("sorted", true)) std::ranges::sort(groups);

  Integers firsts;
  Integers inverse(rows.dim(0));
  Integers counts;
  for (const Integers& group : groups) {
    for (const std::int64_t position : group) inverse[position] = std::ssize(firsts);
    firsts.push_back(group.front());
    counts.push_back(std::ssize(group));
  }
  return std::vector{take(x, list_tensor(firsts), axis), list_tensor(firsts), list_tensor(inverse),
                     list_tensor(counts)};
}

struct Box {
  /// From y1, x1, y2, x2 of any two opposite corners, or from the centre's x and y, the width and the height.
  Box(const float* numbers, bool centred) {
    for (int axis = 0; axis < 2; ++axis) {
      const float a = numbers[axis];
      const float b = numbers[axis + 2];
      low[axis] = centred ? a - b / 2 : std::min(a, b);
      high[axis] = centred ? a + b / 2 : std::max(a, b);
    }
  }

  float area() const { return (high[0] - low[0]) * (high[1] - low[1]); }

  float intersection_over_union(const Box& other) const {
    const auto overlap = [&](int axis) {
      return std::max(std::min(high[axis], other.high[axis]) - std::max(low[axis], other.low[axis]), 0.0F);
    };
    const float shared = overlap(0) * overlap(1);
    return shared > 0 ? shared / (area() + other.area() - shared) : 0;
  }

  std::array<float, 2> low{};
  std::array<float, 2> high{};
};

struct Suppression {
  std::int64_t most = 0;
  float overlap = 0;
  std::optional<float> least_score;

  /// The boxes of one image and class that stay, best first.
  Integers survivors(const std::vector<Box>& boxes, std::span<const float> scores) const {
    Integers candidates;
    for (std::int64_t i = 0; i < std::ssize(scores); ++i) {
      if (least_score ? scores[i] > *least_score : !std::isnan(scores[i])) candidates.push_back(i);
    }
    std::ranges::stable_sort(candidates, [&](std::int64_t a, std::int64_t b) { return scores[a] > scores[b]; });
    Integers kept;
    for (const std::int64_t candidate : candidates) {
      if (std::ssize(kept) >= most) break;
      const auto covers = [&](std::int64_t other) {
        return boxes[other].intersection_over_union(boxes[candidate]) > overlap;
      };
      if (std::ranges::none_of(kept, covers)) kept.push_back(candidate);
    }
    return kept;
  }
};

Outputs trace_non_max_suppression(Call& call) {
  const Shape& shape = call.input(1).shape();
  if (shape.size() != 3 || call.input(0).shape() != Shape{shape[0], shape[2], 4}) {
    fail("its boxes {} and scores {} should be [batch,boxes,4] and [batch,classes,boxes]",
         to_string(call.input(0).shape()), to_string(shape));
  }
  Suppression rule;
  if (call.has_input(2)) rule.most = input_integer(call, 2);
  if (call.has_input(3)) rule.overlap = call.input_scalar(3).as<float>();
  if (call.has_input(4)) rule.least_score = call.input_scalar(4).as<float>();
  const bool centred = call.flag("center_point_box");
  const std::vector<float> numbers = call.input(0).to_vector<float>();
  const std::vector<float> scores = call.input(1).to_vector<float>();

  const std::int64_t count = shape[2];
  Integers selected;
  for (std::int64_t image = 0; image < shape[0] && !scores.empty(); ++image) {
    std::vector<Box> boxes;
    boxes.reserve(count);
    for (std::int64_t i = 0; i < count; ++i) boxes.emplace_back(&numbers[4 * (image * count + i)], centred);
    for (std::int64_t kind = 0; kind < shape[1]; ++kind) {
      const auto own_scores = std::span(scores).subspan((image * shape[1] + kind) * count, count);
      for (const std::int64_t box : rule.survivors(boxes, own_scores))
        selected.insert(selected.end(), {image, kind, box});
    }
  }
  return from_host(selected, {std::ssize(selected) / 3, 3});
}

constexpr Operator selection_table[] = {
    {"Compress", 9, trace_compress},
    {.type = "NonMaxSuppression", .since = 10, .trace = trace_non_max_suppression, .on_host = true},
    {"NonZero", 9, trace_non_zero},
    {.type = "Unique", .since = 11, .trace = trace_unique, .on_host = true},
};

}  // namespace

Operators selection_operators() { return selection_table; }

}  // namespace rabbet::detail::onnx
