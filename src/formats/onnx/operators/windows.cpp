// Convolution and pooling.
#include <algorithm>

#include "formats/onnx/registry.h"
#include "rabbet/elementwise.h"
#include "rabbet/nn.h"
#include "rabbet/views.h"

namespace rabbet::detail::onnx {
namespace {

/// The attributes that they all share.
struct Window {
  Window(Call& call, const Tensor& x, Integers sizes)
      : axes(sizes.size()),
        size(std::move(sizes)),
        strides(per_axis(call, "strides", axes, 1)),
        dilations(per_axis(call, "dilations", axes, 1)),
        pads(per_axis(call, "pads", 2 * axes, 0)),
        // Some converters write an empty string for the default.
        auto_pad(call.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""})) {
    if (x.shape().size() != axes + 2)
      fail("its window ", to_string(size), " does not fit the input ", to_string(x.shape()));
    if (std::ranges::any_of(strides, [](std::int64_t stride) { return stride < 1; })) {
      fail("its strides ", to_string(strides), " must be positive");
    }
    if (auto_pad == "VALID") std::ranges::fill(pads, 0);
  }

  static Integers per_axis(Call& call, std::string_view name, std::size_t count, std::int64_t otherwise) {
    Integers values = call.find<Integers>(name).value_or(Integers{});
    if (values.empty()) values.assign(count, otherwise);
    if (values.size() != count) fail("its ", name, " ", to_string(values), " should have ", count, " numbers");
    return values;
  }

  bool keeps_size() const { return auto_pad.starts_with("SAME"); }
  std::int64_t reach(std::size_t axis) const { return (size[axis] - 1) * dilations[axis] + 1; }

  /// An odd cell goes to the end under SAME_UPPER, and otherwise to the start.
  void share_padding(std::size_t axis, std::int64_t total) {
    pads[axis] = auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
    pads[axes + axis] = total - pads[axis];
  }

  /// Under SAME, pads so that the result's size is the input's over the stride, rounded up.
  void resolve_padding(const Tensor& x) {
    for (std::size_t axis = 0; keeps_size() && axis < axes; ++axis) {
      const std::int64_t input = x.shape()[axis + 2];
      const std::int64_t last_start = (input - 1) / strides[axis] * strides[axis];
      share_padding(axis, std::max<std::int64_t>(last_start + reach(axis) - input, 0));
    }
  }

  std::size_t axes;
  Integers size;
  Integers strides;
  Integers dilations;
  Integers pads;  ///< Every start, then every end.
  std::string_view auto_pad;
};

Window filter_window(Call& call) {
  const Shape& weight = call.input(1).shape();
  if (weight.size() < 3) fail("its weight ", to_string(weight), " has no spatial axis");
  const Integers size(weight.begin() + 2, weight.end());
  if (const Integers stated = call.find<Integers>("kernel_shape").value_or(size); stated != size) {
    fail("its kernel_shape ", to_string(stated), " differs from the weight ", to_string(weight));
  }
  return {call, call.input(0), size};
}

Tensor convolve(Call& call, const Window& window, ConvOptions options) {
  options.stride = window.strides;
  options.padding = window.pads;
  options.dilation = window.dilations;
  options.groups = call.integer("group", 1);
  Tensor y = conv(call.input(0), call.input(1), options);
  if (!call.has_input(2)) return y;

  const Tensor& bias = call.input(2);
  if (bias.size() != y.dim(1)) fail("its bias ", to_string(bias.shape()), " should hold ", y.dim(1), " values");
  Shape per_channel(window.axes + 1, 1);
  per_channel.front() = y.dim(1);
  return y + reshape(bias, per_channel);
}

Outputs trace_conv(Call& call) {
  Window window = filter_window(call);
  window.resolve_padding(call.input(0));
  return convolve(call, window, {});
}

Outputs trace_conv_transpose(Call& call) {
  Window window = filter_window(call);
  Integers extra = Window::per_axis(call, "output_padding", window.axes, 0);
  const Integers wanted = call.find<Integers>("output_shape").value_or(Integers{});
  // Some exporters put the batch and the channels in front.
  if (!wanted.empty() && wanted.size() != window.axes && wanted.size() != window.axes + 2) {
    fail("its output_shape ", to_string(wanted), " should have ", window.axes, " numbers");
  }
  for (std::size_t axis = 0; (window.keeps_size() || !wanted.empty()) && axis < window.axes; ++axis) {
    const std::int64_t input = call.input(0).shape()[axis + 2];
    const std::int64_t output =
        wanted.empty() ? input * window.strides[axis] : wanted[wanted.size() - window.axes + axis];
    const std::int64_t surplus = (input - 1) * window.strides[axis] + window.reach(axis) + extra[axis] - output;
    window.share_padding(axis, std::max<std::int64_t>(surplus, 0));
    extra[axis] -= std::min<std::int64_t>(surplus, 0);
  }
  return convolve(call, window, {.transposed = true, .output_padding = extra});
}

template <Tensor (*function)(const Tensor&, const PerAxis&, const PoolOptions&)>
Tensor pool(Call& call, bool count_padding) {
  const Tensor& x = call.input(0);
  Window window(call, x, call.require<Integers>("kernel_shape"));
  window.resolve_padding(x);
  // Under auto_pad, ONNX's formulas give the same size with and without ceil_mode.
  const bool ceil_mode = call.flag("ceil_mode") && !window.keeps_size() && window.auto_pad != "VALID";
  return function(x, window.size, {window.strides, window.pads, window.dilations, ceil_mode, count_padding});
}

Outputs trace_max_pool(Call& call) {
  call.ignore("storage_order");  // It orders the indices, an output that is refused.
  return pool<max_pool>(call, false);
}

Outputs trace_average_pool(Call& call) { return pool<average_pool>(call, call.flag("count_include_pad")); }

constexpr Operator table[] = {
    {"AveragePool", 7, trace_average_pool},
    {"Conv", 7, trace_conv},
    {"ConvTranspose", 7, trace_conv_transpose},
    {"MaxPool", 7, trace_max_pool},
};

}  // namespace

Operators window_operators() { return table; }

}  // namespace rabbet::detail::onnx
