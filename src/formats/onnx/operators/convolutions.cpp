// Convolutions.
#include <algorithm>

#include "formats/onnx/operators/sampling.h"
#include "formats/onnx/operators/window.h"

namespace rabbet::detail::onnx {
namespace {

Outputs trace_conv(Call& call) {
  Window window = filter_window(call, call.input(1));
  window.resolve_padding(call.input(0));
  return convolve(call, window, call.input(0), call.input(1), call.optional_input(2));
}

Outputs trace_conv_transpose(Call& call) {
  Window window = filter_window(call, call.input(1));
  Integers extra = Window::per_axis(call, "output_padding", window.axes, 0);
  const Integers wanted = call.find<Integers>("output_shape").value_or(Integers{});
  // Some exporters put the batch and the channels in front.
  if (!wanted.empty() && wanted.size() != window.axes && wanted.size() != window.axes + 2)
    fail("its output_shape {} should have {} numbers", to_string(wanted), window.axes);
  for (std::size_t axis = 0; (window.keeps_size() || !wanted.empty()) && axis < window.axes; ++axis) {
    const std::int64_t input = call.input(0).dim(static_cast<std::int64_t>(axis) + 2);
    const std::int64_t output =
        wanted.empty() ? input * window.strides[axis] : wanted[wanted.size() - window.axes + axis];
    const std::int64_t surplus = (input - 1) * window.strides[axis] + window.reach(axis) + extra[axis] - output;
    window.share_padding(axis, std::max<std::int64_t>(surplus, 0));
    extra[axis] -= std::min<std::int64_t>(surplus, 0);
  }
  return convolve(call, window, call.input(0), call.input(1), call.optional_input(2),
                  {.transposed = true, .output_padding = extra});
}

/// Samples every displaced cell of every window, and multiplies those columns by the filters.
Outputs trace_deform_conv(Call& call) {
  const Tensor& x = call.input(0);
  const Tensor& weight = call.input(1);
  const Window window = filter_window(call, weight);
  const std::int64_t groups = call.integer("group", 1);
  const Shape shape = conv_shape(x.shape(), weight.shape(), {window.strides, window.pads, window.dilations, groups});
  const Shape places(shape.begin() + 2, shape.end());
  const std::int64_t batch = x.dim(0);
  const std::int64_t axes = x.rank() - 2;
  const std::int64_t cells = product(window.size);
  const std::int64_t fields = positive(call.integer("offset_group", 1), "offset_group");
  if (x.dim(1) % fields != 0) fail("{} offset groups do not divide the channels of {}", fields, to_string(x.shape()));

  const Tensor offsets = reshape(with_shape(call.input(2), joined({batch, fields * cells * axes}, places), "offset"),
                                 {batch, fields, cells, axes, product(places)});
  const Shape samples{batch, fields, 1, cells * product(places)};
  const std::vector<Tensor> regular = window.coordinates(places);
  Taps taps;
  for (std::int64_t axis = 0; axis < axes; ++axis) {
    const Tensor offset = to_compute(select(offsets, 3, axis));
    const Taps line =
        zero_outside(linear_taps(reshape(offset + cast(regular[axis], offset.dtype()), samples)), x.dim(2 + axis));
    taps = axis == 0 ? line : crossed(taps, line, x.dim(2 + axis));
  }
  Tensor columns = interpolate(reshape(x, {batch, fields, x.dim(1) / fields, product(sizes_of(x, 2))}), taps, 3);
  if (call.has_input(4))
    columns = columns * reshape(with_shape(call.input(4), joined({batch, fields * cells}, places), "mask"), samples);
  const std::int64_t depth = weight.dim(1) * cells;
  const Tensor y = matmul(reshape(weight, {groups, weight.dim(0) / groups, depth}),
                          reshape(cast(columns, x.dtype()), {batch, groups, depth, product(places)}));
  return with_bias(reshape(y, shape), call.optional_input(3));
}

Outputs trace_causal_conv(Call& call) {
  const Tensor x = with_rank(call.input(0), 3, "input");
  const Tensor weight = with_rank(call.input(1), 3, "weight");
  const std::int64_t dilation = positive(call.integer("dilation", 1), "dilation");
  const Shape state{x.dim(0), x.dim(1), product({weight.dim(2) - 1, dilation})};
  const Tensor history =
      call.has_input(3) ? concat({with_shape(call.input(3), state, "past_state"), x}, 2) : pad_axis(x, 2, state[2], 0);
  const Tensor sums = x.size() == 0 ? x : conv(history, weight, {.dilation = dilation, .groups = x.dim(1)});
  const Tensor y = with_bias(sums, call.optional_input(2));
  const bool plain = call.choice("activation", {"none", "silu", "swish"}) == "none";
  return std::vector{plain ? y : silu(y), slice(history, 2, x.dim(2), {})};
}

/// Adds each window's cells back where they came from. Padding goes to one spare cell.
Outputs trace_col2im(Call& call) {
  const Tensor x = with_rank(call.input(0), 3, "input");
  const Shape image = call.input_integers(1);
  const Window window(call, joined({1, 1}, image), call.input_integers(2));
  const Tensor cells = cell_numbers(window.coordinates(window.places(image)), image);
  const std::int64_t channels = x.dim(1) / positive(cells.dim(0), "block size");
  with_shape(x, {x.dim(0), channels * cells.dim(0), cells.dim(1)}, "input");
  const Tensor sums = scatter(zeros({x.dim(0), channels, product(image) + 1}, x.dtype()), along(cells, 2, 3),
                              reshape(x, {x.dim(0), channels, cells.size()}), 2, ScatterMode::add);
  return reshape(slice(sums, 2, 0, -1), joined({x.dim(0), channels}, image));
}

constexpr Operator convolution_table[] = {
    {"CausalConvWithState", 27, trace_causal_conv}, {"Col2Im", 18, trace_col2im},          {"Conv", 7, trace_conv},
    {"ConvTranspose", 7, trace_conv_transpose},     {"DeformConv", 19, trace_deform_conv},
};

}  // namespace

Operators convolution_operators() { return convolution_table; }

}  // namespace rabbet::detail::onnx
