// Operators that move no data.
#include <algorithm>

#include "formats/onnx/registry.h"
#include "rabbet/views.h"

namespace rabbet::detail::onnx {
namespace {

Outputs trace_flatten(Call& call) { return flatten_at(call.input(0), call.integer("axis", 1)); }

Outputs trace_reshape(Call& call) {
  const Tensor& x = call.input(0);
  Sizes shape = call.input_sizes(1);
  if (!call.flag("allowzero")) {
    for (std::int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (shape[axis] == 0) shape[axis] = followed_dim(x, axis);
    }
  }
  return reshape_to(x, shape);
}

Outputs trace_squeeze(Call& call) {
  const Tensor& x = call.input(0);
  const Axes axes = call.list("axes", 13, 1).value_or(Axes{});
  const std::vector<bool> listed = axis_mask(axes, x.rank());
  Sizes shape;
  for (std::int64_t axis = 0; axis < x.rank(); ++axis) {
    const Size size = followed_dim(x, axis);
    if (listed[axis] && size != 1) fail("axis {} of {} does not have size 1", axis, to_string(x.shape()));
    if (axes.empty() ? size != 1 : !listed[axis]) shape.push_back(size);
  }
  return reshape_to(x, shape);
}

Outputs trace_unsqueeze(Call& call) {
  const Tensor& x = call.input(0);
  const std::optional<Axes> axes = call.list("axes", 13, 1);
  if (!axes) fail("it has no axes");
  Sizes shape;
  std::int64_t axis = 0;
  for (const bool added : axis_mask(*axes, x.rank() + std::ssize(*axes)))
    shape.push_back(added ? 1 : followed_dim(x, axis++));
  return reshape_to(x, shape);
}

Outputs trace_transpose(Call& call) {
  const Tensor& x = call.input(0);
  Axes reversed = axis_range(0, x.rank());
  std::ranges::reverse(reversed);
  return permute(x, call.find<Integers>("perm").value_or(reversed));
}

/// Unlike `broadcast_to`, it broadcasts both ways: a size of 1 keeps the input's.
Outputs trace_expand(Call& call) {
  const Tensor& x = call.input(0);
  Sizes shape = call.input_sizes(1);
  shape.insert(shape.begin(), std::max<std::int64_t>(x.rank() - std::ssize(shape), 0), 1);
  for (std::int64_t axis = -x.rank(); axis < 0; ++axis) {
    if (shape.end()[axis] == 1) shape.end()[axis] = followed_dim(x, axis);
  }
  return expand_to(x, shape);
}

Outputs trace_slice(Call& call) {
  Tensor x = call.input(0);
  const std::optional<Sizes> starts = call.size_list("starts", 10, 1);
  const std::optional<Sizes> ends = call.size_list("ends", 10, 2);
  if (!starts || !ends) fail("it needs starts and ends");
  const Axes axes = call.list("axes", 10, 3).value_or(axis_range(0, std::ssize(*starts)));
  const Integers steps = call.has_input(4) ? call.input_integers(4) : Integers(starts->size(), 1);
  if (ends->size() != starts->size() || axes.size() != starts->size() || steps.size() != starts->size())
    fail("its starts, ends, axes and steps differ in length");
  axis_mask(axes, x.rank());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    // Unlike Python's, a start before the front is the front even going backward.
    x = slice_between(x, axes[i], std::max((*starts)[i], -followed_dim(x, axes[i])), (*ends)[i], steps[i]);
  }
  return x;
}

Outputs trace_split(Call& call) {
  const Tensor& x = call.input(0);
  const std::int64_t axis = call.integer("axis", 0);
  const auto count = static_cast<std::int64_t>(call.output_count());
  Sizes sizes = call.size_list("split", 13, 1).value_or(Sizes{});
  if (count == 0 || call.integer("num_outputs", count) != count || (!sizes.empty() && std::ssize(sizes) != count))
    fail("the number of parts differs from its {} outputs", count);
  if (sizes.empty()) {
    const Size size = followed_dim(x, axis);
    if (call.opset() < 18 && size % count != 0) fail("an axis of {} has no {} equal parts", size.example(), count);
    const Size part = (size + count - 1) / count;
    for (std::int64_t i = 0; i < count; ++i) sizes.push_back(std::clamp<Size>(size - i * part, 0, part));
  }
  return split_into(x, sizes, axis);
}

constexpr Operator view_table[] = {
    {"Expand", 8, trace_expand},       {"Flatten", 7, trace_flatten},     {"Reshape", 7, trace_reshape},
    {"Slice", 7, trace_slice},         {"Split", 7, trace_split},         {"Squeeze", 7, trace_squeeze},
    {"Transpose", 7, trace_transpose}, {"Unsqueeze", 7, trace_unsqueeze},
};

}  // namespace

Operators view_operators() { return view_table; }

}  // namespace rabbet::detail::onnx
