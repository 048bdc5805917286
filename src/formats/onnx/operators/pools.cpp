// Pools over sliding windows.
#include <algorithm>

#include "formats/onnx/operators/window.h"

namespace rabbet::detail::onnx {
namespace {

Window pool_window(Call& call) {
  Window window(call, example_spec(call.input(0)).shape, call.require<Integers>("kernel_shape"));
  window.resolve_padding(call.input(0));
  return window;
}

PoolOptions pool_options(Call& call, const Window& window, bool count_padding = false) {
  // Under auto_pad, ONNX's formulas give the same size with and without ceil_mode.
  const bool ceil_mode = call.flag("ceil_mode") && !window.keeps_size() && window.auto_pad != "VALID";
  return {window.strides, window.pads, window.dilations, ceil_mode, count_padding};
}

/// Where in all of x each maximum first occurs.
Tensor winners(const Tensor& x, const Tensor& maxima, const Window& window, bool column_major) {
  Shape image = sizes_of(x, 2);
  const std::int64_t area = product(image);
  const std::int64_t planes = x.dim(0) * x.dim(1);
  std::vector<Tensor> coordinates = window.coordinates(sizes_of(maxima, 2));
  Tensor cells = cell_numbers(coordinates, image);
  const Tensor values = take(reshape(x, {planes, area}), minimum(cells, area - 1), 1);
  const Tensor wins = (cells < area) & ((values == reshape(maxima, {planes, 1, cells.dim(1)})) | (values != values));
  if (column_major) {
    std::ranges::reverse(coordinates);
    std::ranges::reverse(image);
    cells = cell_numbers(coordinates, image);
  }
  const Tensor first = gather(unsqueeze(cells, 0), argmax(cast(wins, DType::u8), {1}, {.keep_dims = true}), 1);
  return reshape(first + positions(planes, 0, 3) * area, maxima.shape());
}

Outputs trace_max_pool(Call& call) {
  const Window window = pool_window(call);
  const bool column_major = call.flag("storage_order");
  const Tensor y = max_pool(call.input(0), window.size, pool_options(call, window));
  if (!call.wants_output(1)) return y;
  return std::vector{y, winners(call.input(0), y, window, column_major)};
}

Outputs trace_average_pool(Call& call) {
  const Window window = pool_window(call);
  return average_pool(call.input(0), window.size, pool_options(call, window, call.flag("count_include_pad")));
}

/// A window's sum is its average times the number of its cells that lie in the image.
Outputs trace_lp_pool(Call& call) {
  const Tensor& x = call.input(0);
  const Window window = pool_window(call);
  const auto p = static_cast<double>(positive(call.integer("p", 2), "p"));
  const Tensor average = average_pool(pow(abs(to_compute(x)), p), window.size, pool_options(call, window));
  const Shape image = sizes_of(x, 2);
  const Shape places = sizes_of(average, 2);
  const Tensor count = reshape(sum(cell_numbers(window.coordinates(places), image) < product(image), {0}), places);
  return cast(pow(where(count > 0, average * cast(count, average.dtype()), 0), 1 / p), x.dtype());
}

Outputs trace_max_unpool(Call& call) {
  const Tensor& x = call.input(0);
  const Window window = pool_window(call);
  Shape shape = x.shape();
  for (std::size_t axis = 0; axis < window.axes; ++axis) {
    const std::int64_t padding = window.pads[axis] + window.pads[window.axes + axis];
    shape[axis + 2] = (shape[axis + 2] - 1) * window.strides[axis] + window.size[axis] - padding;
  }
  // The indices count in the stated shape, as in PyTorch and from ONNX 1.24 on.
  if (call.has_input(2)) {
    const Shape stated = call.input_integers(2);
    if (stated.size() != shape.size() || !std::equal(shape.begin(), shape.begin() + 2, stated.begin()))
      fail("its output_shape {} does not fit its input {}", to_string(stated), to_string(x.shape()));
    shape = stated;
  }
  expect_within_limit(call, shape, x.dtype(), "result");
  const Tensor indices = reshape(with_shape(call.input(1), x.shape(), "indices"), {x.size()});
  return reshape(scatter(zeros({product(shape)}, x.dtype()), indices, reshape(x, {x.size()}), 0), shape);
}

constexpr Operator pool_table[] = {
    {"AveragePool", 7, trace_average_pool},
    {"LpPool", 7, trace_lp_pool},
    {"MaxPool", 7, trace_max_pool},
    {"MaxUnpool", 9, trace_max_unpool},
};

}  // namespace

Operators pool_operators() { return pool_table; }

}  // namespace rabbet::detail::onnx
