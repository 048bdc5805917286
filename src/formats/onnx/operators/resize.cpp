// Resizing is separable. For each axis the host works out which cells a result reads, and with what weights.
#include <algorithm>
#include <cmath>
#include <ranges>

#include "formats/onnx/operators/sampling.h"

namespace rabbet::detail::onnx {
namespace {

struct Method {
  std::string_view mode;
  std::string_view coordinates = "asymmetric";
  std::string_view rounding = {};  ///< Empty before opset 11: down when enlarging, and up when shrinking.
  double cubic_a = usual_cubic_a;
  bool antialias = false;
  bool exclude_outside = false;
  double outside_value = 0;

  bool crops() const { return coordinates == "tf_crop_and_resize"; }
};

struct Stretch {
  std::int64_t axis;
  double input;
  std::int64_t output;
  double length;     ///< The input's size times the scale, which need not be whole.
  double start = 0;  ///< Of the crop, as a fraction.
  double end = 1;

  double scale() const { return length / input; }
};

/// Where a position of the result lies in the input. Dividing last keeps the whole numbers whole.
double source_of(double position, const Stretch& axis, std::string_view coordinates) {
  if (coordinates == "asymmetric") return position * axis.input / axis.length;
  const auto last = static_cast<double>(axis.output - 1);
  if (coordinates == "align_corners") return last > 0 ? position * (axis.input - 1) / last : 0;
  if (coordinates == "tf_crop_and_resize") {
    const double share = last > 0 ? position / last : 0.5;
    return std::lerp(axis.start, axis.end, share) * (axis.input - 1);
  }
  const double centre = (position + 0.5) * axis.input / axis.length;
  if (coordinates == "tf_half_pixel_for_nn") return centre;
  if (coordinates == "pytorch_half_pixel" && axis.output == 1) return 0;
  if (coordinates != "half_pixel_symmetric") return centre - 0.5;
  return centre - 0.5 + axis.input / 2 * (1 - static_cast<double>(axis.output) / axis.length);
}

double nearest_to(double source, const Stretch& axis, std::string_view rounding) {
  // A scale such as 0.6 is inexact in f32, which must not push a position that is whole, or a tie, to one side.
  const double half_steps = std::round(2 * source) / 2;
  const bool inexact = axis.length != std::floor(axis.length);
  if (inexact && std::abs(source - half_steps) < 1e-7 * (std::abs(source) + 1)) source = half_steps;
  if (rounding == "round_prefer_floor") return std::ceil(source - 0.5);
  if (rounding == "round_prefer_ceil") return std::floor(source + 0.5);
  return rounding == "ceil" || (rounding.empty() && axis.scale() < 1) ? std::ceil(source) : std::floor(source);
}

double filter_weight(double distance, const Method& method) {
  if (method.mode == "linear") return std::max(1 - distance, 0.0);
  if (distance >= 2) return 0;
  return distance <= 1 ? cubic_near(distance, method.cubic_a) : cubic_far(distance, method.cubic_a);
}

std::int64_t cell_at(double position, const Stretch& axis) {
  return position > 0 ? static_cast<std::int64_t>(std::min(position, axis.input - 1)) : 0;
}

Tensor filtered(const Tensor& x, const Stretch& axis, const std::vector<double>& sources, const Method& method) {
  const double squeeze = method.antialias ? std::min(axis.scale(), 1.0) : 1;
  const auto radius = static_cast<std::int64_t>(std::ceil((method.mode == "cubic" ? 2 : 1) / squeeze));
  const std::int64_t taps = 2 * radius;
  Integers cells;
  std::vector<double> weights;
  for (const double source : sources) {
    double total = 0;
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      const double position = std::floor(source) + static_cast<double>(tap + 1 - radius);
      const bool excluded = method.exclude_outside && (position < 0 || position >= axis.input);
      cells.push_back(cell_at(position, axis));
      total += weights.emplace_back(excluded ? 0 : filter_weight(std::abs(position - source) * squeeze, method));
    }
    for (std::int64_t tap = 1; tap <= taps && total != 0; ++tap) weights.end()[-tap] /= total;
  }
  const Tensor cell = from_host(cells, {axis.output, taps});
  const Tensor weight = cast(from_host(weights, cell.shape()), promote(x.dtype(), DType::f32));

  // A few taps fuse into one pass over the result. A wide filter is a reduction.
  if (taps > 4) {
    const Tensor spread = reshape(weight, joined(cell.shape(), Shape(x.rank() - axis.axis - 1, 1)));
    return sum(take(x, cell, axis.axis) * spread, {axis.axis + 1});
  }
  const auto term = [&](std::int64_t tap) {
    return take(x, select(cell, 1, tap), axis.axis) * along(select(weight, 1, tap), axis.axis, x.rank());
  };
  Tensor y = term(0);
  for (std::int64_t tap = 1; tap < taps; ++tap) y = y + term(tap);
  return y;
}

Tensor resample(Call& call, const Tensor& x, const std::vector<Stretch>& axes, const Method& method) {
  Sizes shape = followed_shape(x);
  for (const Stretch& axis : axes) shape[axis.axis] = axis.output;
  if (std::ranges::find(shape, 0) != shape.end()) return expand_to(zeros({}, x.dtype()), shape);
  expect_within_limit(call, examples_of(shape), x.dtype(), "result");  // before the tables are built

  Tensor y = x;
  Tensor outside;
  // The first axis comes last: the largest gather then moves whole rows.
  for (const Stretch& axis : std::views::reverse(axes)) {
    if (axis.length == axis.input && axis.start == 0 && axis.end == 1) continue;
    if (axis.input == 1 && !method.crops() && !method.exclude_outside) continue;  // it is repeated at the end
    std::vector<double> sources(axis.output);
    for (std::int64_t i = 0; i < axis.output; ++i)
      sources[i] = source_of(static_cast<double>(i), axis, method.coordinates);
    if (method.mode == "nearest") {
      Integers cells;
      for (const double source : sources) cells.push_back(cell_at(nearest_to(source, axis, method.rounding), axis));
      y = take(y, list_tensor(cells), axis.axis);
    } else {
      y = filtered(y, axis, sources, method);
    }
    if (method.crops()) {
      const Tensor source = along(list_tensor(sources), axis.axis, x.rank());
      const Tensor beyond = (source < 0) | (source > axis.input - 1);
      outside = outside.defined() ? outside | beyond : beyond;
    }
  }
  if (outside.defined()) y = where(outside, method.outside_value, y);
  return expand_to(cast(is_floating(x.dtype()) || y.dtype() == x.dtype() ? y : round(y), x.dtype()), shape);
}

/// The tables are built on the host, and are many times the size of an axis.
Stretch stretch_of(const Tensor& x, std::int64_t axis, double output, double length) {
  constexpr double longest = 1 << 26;
  if (!(output >= 0 && output <= longest) || (x.dim(axis) == 0 && output > 0))
    fail("axis {} of {} cannot be resized to {}", axis, to_string(x.shape()), std::to_string(output));
  return {normal_axis(axis, x.rank()), static_cast<double>(x.dim(axis)), static_cast<std::int64_t>(output), length};
}

std::vector<Stretch> by_scales(const Tensor& x, const Axes& axes, const std::vector<double>& scales) {
  if (scales.size() != axes.size()) fail("it has {} scales for {} axes", scales.size(), axes.size());
  std::vector<Stretch> stretches;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    // In f32, as the scale is: 10 times 0.7 is then 7.
    const float length = static_cast<float>(x.dim(axes[i])) * static_cast<float>(scales[i]);
    const double exact = static_cast<double>(x.dim(axes[i])) * scales[i];
    stretches.push_back(stretch_of(x, axes[i], std::floor(length), exact));
  }
  return stretches;
}

std::vector<Stretch> by_sizes(const Tensor& x, const Axes& axes, const Sizes& sizes, std::string_view policy) {
  if (sizes.size() != axes.size()) fail("it has {} sizes for {} axes", sizes.size(), axes.size());
  std::vector<Stretch> stretches;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const auto size = static_cast<double>(sizes[i].pinned());
    stretches.push_back(stretch_of(x, axes[i], size, size));
  }
  if (policy == "stretch" || x.size() == 0 || axes.empty()) return stretches;
  const auto [least, most] = std::ranges::minmax(stretches, {}, &Stretch::scale);
  const Stretch& leader = policy == "not_larger" ? least : most;
  for (Stretch& axis : stretches) {
    const double length = axis.input * leader.length / leader.input;
    axis = stretch_of(x, axis.axis, std::floor(length + 0.5), length);
  }
  return stretches;
}

/// Whether enlarging by a whole factor repeats each cell.
bool repeats_cells(const Method& method) {
  if (method.mode != "nearest") return false;
  if (method.coordinates == "asymmetric") return method.rounding.empty() || method.rounding == "floor";
  return method.coordinates.ends_with("half_pixel") && method.rounding.starts_with("round");
}

/// Takes the axes that stay, or whose cells only repeat, out of `axes` and `targets`, so that their sizes stay free.
/// `factor_of(target, size)` gives a whole factor, or 0.
template <class Target, class F>
Tensor repeated_axes(Tensor x, Axes& axes, std::vector<Target>& targets, const Method& method, const F& factor_of) {
  if (method.crops() || axes.size() != targets.size()) return x;
  for (std::int64_t i = std::ssize(axes); i-- > 0;) {
    const Size size = followed_dim(x, axes[i]);
    if (!size.varies()) continue;
    const std::int64_t factor = factor_of(targets[i], size);
    if (factor != 1 && !(factor > 1 && repeats_cells(method) && size * factor <= 1 << 24)) continue;
    if (factor > 1) x = take(x, floor_divide(count_to(size * factor), factor), axes[i]);
    axes.erase(axes.begin() + i);
    targets.erase(targets.begin() + i);
  }
  return x;
}

std::int64_t whole_scale(double scale, const Size& size) {
  // Past that, f32 rounds even the size itself.
  return scale >= 1 && scale < 0x1p24 && scale == std::floor(scale) && size <= 1 << 24 ? std::llround(scale) : 0;
}

std::int64_t whole_ratio(const Size& target, const Size& size) {
  const std::int64_t factor = target.example() / size.example();
  return factor >= 1 && target == size * factor ? factor : 0;
}

Outputs trace_upsample(Call& call) {
  const Tensor& x = call.input(0);
  const auto stated = call.opset() < 9 ? call.require<std::vector<float>>("scales") : std::vector<float>{};
  auto scales = call.opset() < 9 ? std::vector<double>(stated.begin(), stated.end()) : call.input_reals(1);
  const Method method{call.choice("mode", {"nearest", "linear"})};
  Axes axes = axis_range(0, x.rank());
  const Tensor rest = repeated_axes(x, axes, scales, method, whole_scale);
  return resample(call, rest, by_scales(rest, axes, scales), method);
}

Outputs trace_resize(Call& call) {
  const Method method{
      call.choice("mode", {"nearest", "linear", "cubic"}),
      call.choice("coordinate_transformation_mode",
                  {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
                   "tf_half_pixel_for_nn", "tf_crop_and_resize"}),
      call.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}),
      call.real("cubic_coeff_a", usual_cubic_a),
      call.flag("antialias"),
      call.flag("exclude_outside"),
      call.real("extrapolation_value", 0),
  };
  Tensor x = call.input(0);
  Axes axes = call.find<Integers>("axes").value_or(axis_range(0, x.rank()));
  axis_mask(axes, x.rank());
  const std::string_view policy = call.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  // Before opset 13, an input was left out by making it empty.
  const auto given = [&](std::size_t index) { return call.has_input(index) && call.input(index).size() > 0; };
  if (given(2) == given(3)) fail("it needs scales or sizes, but not both");
  std::vector<Stretch> stretches;
  if (given(2)) {
    std::vector<double> scales = call.input_reals(2);
    x = repeated_axes(x, axes, scales, method, whole_scale);
    stretches = by_scales(x, axes, scales);
  } else {
    Sizes sizes = call.input_sizes(3);
    if (policy == "stretch") x = repeated_axes(x, axes, sizes, method, whole_ratio);
    stretches = by_sizes(x, axes, sizes, policy);
  }
  if (given(1) && method.crops()) {
    const std::vector<double> region = call.input_reals(1);
    if (region.size() != 2 * axes.size()) fail("its roi has {} numbers for {} axes", region.size(), axes.size());
    for (std::size_t i = 0; i < axes.size(); ++i) {
      stretches[i].start = region[i];
      stretches[i].end = region[axes.size() + i];
    }
  }
  return resample(call, x, stretches, method);
}

constexpr Operator resize_table[] = {
    {"Resize", 10, trace_upsample},
    {"Resize", 11, trace_resize},
    {"Upsample", 7, trace_upsample},
};

}  // namespace

Operators resize_operators() { return resize_table; }

}  // namespace rabbet::detail::onnx
