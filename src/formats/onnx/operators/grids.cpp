// Operators that sample an image where the data says.
#include <algorithm>

#include "formats/onnx/operators/sampling.h"

namespace rabbet::detail::onnx {
namespace {

/// Folds positions back and forth into [low, high].
Tensor reflected(const Tensor& position, double low, double high) {
  const double span = high - low;
  return span > 0 ? high - abs((position - low) % (2 * span) - span) : position * 0;
}

/// Of coordinates that run from -1 to 1 over an axis.
Taps grid_taps(Call& call, const Tensor& coordinate, std::int64_t size) {
  const std::string_view mode = call.opset() < 20 ? call.choice("mode", {"bilinear", "nearest", "bicubic"})
                                                  : call.choice("mode", {"linear", "nearest", "cubic"});
  const std::string_view padding = call.choice("padding_mode", {"zeros", "border", "reflection"});
  const double margin = call.flag("align_corners") ? 0 : 0.5;
  const auto last = static_cast<double>(size - 1);
  const auto folded = [&](const Tensor& at) {
    if (padding == "zeros") return at;
    return clip(padding == "border" ? at : reflected(at, -margin, last + margin), 0, last);
  };
  const Tensor position = (coordinate + 1) * (last / 2 + margin) - margin;
  if (mode.ends_with("linear")) return zero_outside(linear_taps(folded(position)), size);
  if (mode == "nearest") return zero_outside({{cast(round(folded(position)), DType::i64), ones({})}}, size);

  Taps taps;
  for (const int step : {-1, 0, 1, 2}) {
    const Tensor cell = floor(position) + step;
    const Tensor distance = abs(position - cell);
    const Tensor weight = step == 0 || step == 1 ? cubic_near(distance) : cubic_far(distance);
    taps.push_back({cast(round(folded(cell)), DType::i64), weight});
  }
  return zero_outside(taps, size);
}

Outputs trace_grid_sample(Call& call) {
  const Tensor& x = call.input(0);
  const Tensor grid = with_rank(call.input(1), x.rank(), "grid");
  const std::int64_t axes = x.rank() - 2;
  if (axes < 1 || axes > 4 || grid.dim(0) != x.dim(0) || grid.dim(-1) != axes)
    fail("its grid {} does not fit the input {}", to_string(grid.shape()), to_string(x.shape()));
  const Shape samples = sizes_of(grid, 1, axes + 1);
  const Tensor points = reshape(to_compute(grid), {x.dim(0), 1, product(samples), axes});
  Taps taps;
  for (std::int64_t axis = 0; axis < axes; ++axis) {
    const Taps line = grid_taps(call, select(points, 3, axes - 1 - axis), x.dim(2 + axis));
    taps = axis == 0 ? line : crossed(taps, line, x.dim(2 + axis));
  }
  const Tensor y = interpolate(reshape(x, {x.dim(0), x.dim(1), product(sizes_of(x, 2))}), taps, 2);
  return reshape(cast(y, x.dtype()), joined(sizes_of(x, 0, 2), samples));
}

Outputs trace_affine_grid(Call& call) {
  const Integers size = call.input_integers(1);
  if (size.size() != 4 && size.size() != 5) fail("its size {} should have 4 or 5 numbers", to_string(size));
  const std::int64_t axes = std::ssize(size) - 2;
  const Tensor theta = with_shape(call.input(0), {size[0], axes, axes + 1}, "theta");
  const bool align_corners = call.flag("align_corners");
  const auto column = [&](std::int64_t index) {
    return reshape(to_compute(select(theta, 2, index)), joined({size[0]}, joined(Shape(axes, 1), {axes})));
  };
  Tensor grid = column(axes);
  for (std::int64_t axis = 0; axis < axes; ++axis) {
    const std::int64_t count = positive(size[2 + axis], "size");
    const Tensor cell = cast(positions(count, 1 + axis, axes + 2), grid.dtype());
    const Tensor share = align_corners ? cell / std::max<std::int64_t>(count - 1, 1) : (cell + 0.5) / count;
    grid = grid + (share * 2 - 1) * column(axes - 1 - axis);
  }
  return cast(grid, theta.dtype());
}

/// The channels of every pixel in the batch, for the samples of regions to gather from along axis 4.
Tensor pixel_rows(const Tensor& x) {
  return reshape(permute(x, {0, 2, 3, 1}), {1, 1, 1, 1, x.dim(0) * x.dim(2) * x.dim(3), x.dim(1)});
}

/// The samples of every region along one axis of the image.
struct RegionSamples {
  Taps taps;
  Tensor used;   ///< Regions with fewer samples than the most are padded.
  Tensor count;  ///< In each bin.
};

/// Its tensors broadcast to [regions, rows, columns, samples down, samples across, channels].
RegionSamples sample_regions(Call& call, std::int64_t axis, std::int64_t bins) {
  const bool half_pixel = call.opset() >= 16 && call.choice("coordinate_transformation_mode",
                                                            {"half_pixel", "output_half_pixel"}) == "half_pixel";
  const Tensor corners = to_compute(call.input(1)) * call.real("spatial_scale", 1) - (half_pixel ? 0.5 : 0);
  const Tensor start = along(select(corners, 1, 1 - axis), 0, 6);
  const Tensor extent = along(select(corners, 1, 3 - axis), 0, 6) - start;
  const Tensor bin = (half_pixel ? extent : maximum(extent, 1)) / bins;

  // With no ratio, the largest region decides how many samples there is room for.
  std::int64_t most = call.integer("sampling_ratio", 0);
  const Tensor count = most > 0 ? full({}, most, bin.dtype()) : maximum(ceil(bin), 0);
  if (most <= 0) most = bin.size() == 0 ? 1 : cast(maximum(max(count), 1), DType::i64).item<std::int64_t>();
  const Tensor sample = cast(positions(most, 3 + axis, 6), bin.dtype());
  const Tensor position = start + cast(positions(bins, 1 + axis, 6), bin.dtype()) * bin + (sample + 0.5) * bin / count;

  const std::int64_t size = call.input(0).dim(2 + axis);
  RegionSamples samples{zero_outside(linear_taps(clip(position, 0, size - 1)), size), sample < count, count};
  for (Tap& tap : samples.taps) tap.weight = where(samples.used & (position >= -1) & (position <= size), tap.weight, 0);
  return samples;
}

Outputs trace_roi_align(Call& call) {
  const Tensor x = with_rank(call.input(0), 4, "input");
  const Tensor images = with_rank(call.input(2), 1, "batch_indices");
  with_shape(call.input(1), {images.size(), 4}, "rois");
  RegionSamples rows = sample_regions(call, 0, positive(call.integer("output_height", 1), "output_height"));
  const RegionSamples columns = sample_regions(call, 1, positive(call.integer("output_width", 1), "output_width"));
  const Shape& down = rows.taps[0].cell.shape();
  const Shape& across = columns.taps[0].cell.shape();
  expect_within_limit(call, joined(down, {across[2], across[4], x.dim(1)}), x.dtype(), "samples");
  for (Tap& tap : rows.taps) tap.cell = along(images, 0, 6) * x.dim(2) + tap.cell;
  const Taps taps = crossed(rows.taps, columns.taps, x.dim(3));
  const Tensor pixels = pixel_rows(x);

  Tensor y;
  if (call.choice("mode", {"avg", "max"}) == "avg") {
    y = sum(interpolate(pixels, taps, 4) / maximum(rows.count * columns.count, 1), {3, 4});
  } else {
    // ONNX takes the greatest weighted corner, not the greatest sample.
    Tensor peak = interpolate(pixels, {taps[0]}, 4);
    for (std::size_t i = 1; i < taps.size(); ++i) peak = maximum(peak, interpolate(pixels, {taps[i]}, 4));
    y = max(where(rows.count * columns.count > 0, where(rows.used & columns.used, peak, -infinity), 0), {3, 4});
  }
  return permute(cast(y, x.dtype()), {0, 3, 1, 2});
}

/// The whole cells that each bin covers along one axis, laid out as samples are. The last repeats to fill the room.
struct BinCells {
  Tensor cell;
  Tensor filled;
};

BinCells cover_bins(Call& call, std::int64_t axis, std::int64_t bins) {
  const Tensor scaled = to_compute(call.input(1)) * call.real("spatial_scale", 1);
  const Tensor corners = trunc(scaled + sign(scaled) * 0.5);
  const Tensor start = along(select(corners, 1, 2 - axis), 0, 6);
  const Tensor length = maximum(along(select(corners, 1, 4 - axis), 0, 6) - start + 1, 1) / bins;
  const Tensor bin = cast(positions(bins, 1 + axis, 6), length.dtype());
  const std::int64_t size = call.input(0).dim(2 + axis);
  const Tensor first = cast(clip(floor(bin * length) + start, 0, size), DType::i64);
  const Tensor end = cast(clip(ceil((bin + 1) * length) + start, 0, size), DType::i64);
  const std::int64_t most = first.size() == 0 ? 1 : maximum(max(end - first), 1).item<std::int64_t>();
  return {maximum(minimum(first + positions(most, 3 + axis, 6), end - 1), 0), first < end};
}

Outputs trace_max_roi_pool(Call& call) {
  const Tensor x = with_rank(call.input(0), 4, "input");
  const Tensor regions = with_shape(call.input(1), {call.input(1).dim(0), 5}, "rois");
  const auto bins = call.require<Integers>("pooled_shape");
  if (bins.size() != 2) fail("its pooled_shape {} should have 2 numbers", to_string(bins));
  const BinCells rows = cover_bins(call, 0, positive(bins[0], "pooled height"));
  const BinCells columns = cover_bins(call, 1, positive(bins[1], "pooled width"));
  const Tensor image = along(cast(select(regions, 1, 0), DType::i64), 0, 6);
  const Tensor values = gather(pixel_rows(x), (image * x.dim(2) + rows.cell) * x.dim(3) + columns.cell, 4);
  return permute(max(where(rows.filled & columns.filled, values, 0), {3, 4}), {0, 3, 1, 2});
}

constexpr Operator grid_table[] = {
    {"AffineGrid", 20, trace_affine_grid},
    {"GridSample", 16, trace_grid_sample},
    {"MaxRoiPool", 7, trace_max_roi_pool},
    {"RoiAlign", 10, trace_roi_align},
};

}  // namespace

Operators grid_operators() { return grid_table; }

}  // namespace rabbet::detail::onnx
