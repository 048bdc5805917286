#include "formats/onnx/operators/window.h"

#include <algorithm>

namespace rabbet::detail::onnx {

Window::Window(Call& call, const Shape& example, Integers sizes)
    : axes(sizes.size()),
      size(std::move(sizes)),
      strides(per_axis(call, "strides", axes, 1)),
      dilations(per_axis(call, "dilations", axes, 1)),
      pads(per_axis(call, "pads", 2 * axes, 0)),
      // Some converters write an empty string for the default.
      auto_pad(call.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""})) {
  if (axes == 0 || example.size() != axes + 2)
    fail("its window {} does not fit the input {}", to_string(size), to_string(example));
  if (std::ranges::min(strides) < 1) fail("its strides {} must be positive", to_string(strides));
  expect_within_limit(call, size, DType::u8, "window");
  if (auto_pad == "VALID") std::ranges::fill(pads, 0);
}

Integers Window::per_axis(Call& call, std::string_view name, std::size_t count, std::int64_t otherwise) {
  Integers values = call.find<Integers>(name).value_or(Integers{});
  if (values.empty()) values.assign(count, otherwise);
  if (values.size() != count) fail("its {} {} should have {} numbers", name, to_string(values), count);
  return values;
}

void Window::share_padding(std::size_t axis, std::int64_t total) {
  pads[axis] = auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
  pads[axes + axis] = total - pads[axis];
}

void Window::resolve_padding(const Tensor& x) {
  for (std::size_t axis = 0; keeps_size() && axis < axes; ++axis) {
    // Only the remainder matters, so lengths that share it share a trace.
    const Size rest = (followed_dim(x, static_cast<std::int64_t>(axis) + 2) - 1) % strides[axis];
    static_cast<void>(rest == rest.example());
    share_padding(axis, std::max<std::int64_t>(reach(axis) - 1 - rest.example(), 0));
  }
}

Shape Window::places(const Shape& image) const {
  const Shape shape = conv_shape(joined({1, 1}, image), joined({1, 1}, size), {strides, pads, dilations});
  return {shape.begin() + 2, shape.end()};
}

std::vector<Tensor> Window::coordinates(const Shape& places) const {
  Tensor cell = positions(product(size), 0, 2);
  Tensor place = positions(product(places), 1, 2);
  std::vector<Tensor> each(axes);
  for (std::size_t axis = axes; axis-- > 0;) {
    each[axis] = cell % size[axis] * dilations[axis] + place % places[axis] * strides[axis] - pads[axis];
    cell = floor_divide(cell, size[axis]);
    place = floor_divide(place, places[axis]);
  }
  return each;
}

Tensor cell_numbers(const std::vector<Tensor>& coordinates, const Shape& image) {
  Tensor number = zeros({}, DType::i64);
  Tensor inside = ones({}, DType::boolean);
  for (std::size_t axis = 0; axis < image.size(); ++axis) {
    number = number * image[axis] + coordinates[axis];
    inside = inside & (coordinates[axis] >= 0) & (coordinates[axis] < image[axis]);
  }
  return where(inside, number, product(image));
}

Window filter_window(Call& call, const Tensor& weight) {
  if (weight.rank() < 3) fail("its weight {} has no spatial axis", to_string(weight.shape()));
  const Integers size = sizes_of(weight, 2);
  if (const Integers stated = call.find<Integers>("kernel_shape").value_or(size); stated != size)
    fail("its kernel_shape {} differs from the weight {}", to_string(stated), to_string(weight.shape()));
  return {call, example_spec(call.input(0)).shape, size};
}

Tensor with_bias(const Tensor& y, const Tensor& bias) {
  if (!bias.defined()) return y;
  if (bias.size() != y.dim(1)) fail("its bias {} should hold {} values", to_string(bias.shape()), y.dim(1));
  return y + along(bias, 0, y.rank() - 1);
}

Tensor convolve(Call& call, const Window& window, const Tensor& x, const Tensor& weight, const Tensor& bias,
                ConvOptions options) {
  options.stride = window.strides;
  options.padding = window.pads;
  options.dilation = window.dilations;
  options.groups = call.integer("group", 1);
  return with_bias(conv(x, weight, options), bias);
}

}  // namespace rabbet::detail::onnx
