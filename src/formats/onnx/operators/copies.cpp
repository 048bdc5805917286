// Operators that copy elements to new places.
#include <algorithm>
#include <utility>

#include "formats/onnx/registry.h"
#include "rabbet/views.h"

namespace rabbet::detail::onnx {
namespace {

Outputs trace_concat(Call& call) { return concat(call.inputs(), call.require<std::int64_t>("axis")); }

Outputs trace_gather(Call& call) {
  const std::int64_t axis = call.integer("axis", 0);
  // This is how exporters write x[:, 0], which needs no copy.
  if (call.input(1).rank() == 0 && call.is_constant(1))
    return select(call.input(0), axis, call.input_integers(1).front());
  return take(call.input(0), call.input(1), axis);
}

/// On the other axes the indices cover the front of the data, where `gather` would broadcast them.
Outputs trace_gather_elements(Call& call) {
  Tensor x = call.input(0);
  const Tensor& indices = call.input(1);
  const std::int64_t axis = normal_axis(call.integer("axis", 0), x.rank());
  for (std::int64_t other = 0; other < x.rank(); ++other) {
    if (other == axis || indices.dim(other) == x.dim(other)) continue;
    if (indices.dim(other) > x.dim(other)) {
      fail("the indices ", to_string(indices.shape()), " reach past the data ", to_string(call.input(0).shape()));
    }
    x = slice(x, other, 0, indices.dim(other));
  }
  return gather(x, indices, axis);
}

PadOptions pad_options(Call& call) {
  const std::string_view mode = call.choice("mode", {"constant", "edge", "reflect", "wrap"});
  PadOptions options;
  if (mode == "edge") options.mode = PadMode::edge;
  if (mode == "reflect") options.mode = PadMode::reflect;
  if (mode == "wrap") options.mode = PadMode::wrap;
  if (call.opset() < 11) {
    const double value = call.real("value", 0);
    if (value != 0) options.value = value;
  } else if (call.has_input(2) && call.input(2).size() > 0 && mode == "constant") {
    options.value = call.input_scalar(2);
  }
  return options;
}

Outputs trace_pad(Call& call) {
  const Tensor& x = call.input(0);
  const Integers pads = call.list("pads", 11, 1).value_or(Integers{});
  const Axes axes = call.has_input(3) ? call.input_integers(3) : axis_range(0, x.rank());
  if (pads.size() != 2 * axes.size())
    fail(axes.size(), " axes need ", 2 * axes.size(), " pads, but it has ", pads.size());
  axis_mask(axes, x.rank());
  Integers before(x.rank());
  Integers after(x.rank());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    before[normal_axis(axes[i], x.rank())] = pads[i];
    after[normal_axis(axes[i], x.rank())] = pads[axes.size() + i];
  }
  const PadOptions options = pad_options(call);
  if (options.mode != PadMode::constant) return pad(x, before, after, options);

  // A crop at one end may go on into the padding at the other.
  for (std::int64_t axis = 0; axis < x.rank(); ++axis) {
    for (auto [crop, other] : {std::pair(&before[axis], &after[axis]), std::pair(&after[axis], &before[axis])}) {
      const std::int64_t excess = std::min(-*crop - x.dim(axis), *other);
      if (excess <= 0) continue;
      *crop += excess;
      *other -= excess;
    }
  }
  return pad(x, before, after, options);
}

Outputs trace_tile(Call& call) {
  Tensor x = call.input(0);
  const Integers repeats = call.input_integers(1);
  if (std::ssize(repeats) != x.rank()) fail("it has ", repeats.size(), " repeats for ", x.rank(), " axes");
  for (std::int64_t axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis] == 1) continue;
    Shape shape = x.shape();
    Shape repeated = shape;
    repeated.insert(repeated.begin() + axis, repeats[axis]);
    shape[axis] *= repeats[axis];
    x = reshape(broadcast_to(unsqueeze(x, axis), repeated), shape);
  }
  return x;
}

constexpr Operator table[] = {
    {"Concat", 7, trace_concat}, {"Gather", 7, trace_gather}, {"GatherElements", 11, trace_gather_elements},
    {"Pad", 7, trace_pad},       {"Tile", 7, trace_tile},
};

}  // namespace

Operators copy_operators() { return table; }

}  // namespace rabbet::detail::onnx
