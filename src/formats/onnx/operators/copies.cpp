// Operators that copy elements to new places.
#include <algorithm>
#include <utility>

#include "formats/onnx/operators/common.h"

namespace rabbet::detail::onnx {
namespace {

Outputs trace_concat(Call& call) { return concat(call.inputs(), call.require<std::int64_t>("axis")); }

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

/// For counts that follow a length, none of which crops.
Tensor pad_by_joining(Tensor x, const Axes& axes, const Sizes& pads, const PadOptions& options) {
  const Tensor fill = pad(zeros({0}, x.dtype()), {0}, {1}, options);
  for (std::size_t i = 0; i < pads.size(); ++i) {
    if (pads[i] == 0) continue;
    const std::int64_t axis = normal_axis(axes[i % axes.size()], x.rank());
    Sizes shape = followed_shape(x);
    shape[axis] = pads[i];
    const Tensor margin = expand_to(fill, shape);
    x = concat(i < axes.size() ? std::vector{margin, x} : std::vector{x, margin}, axis);
  }
  return x;
}

Outputs trace_pad(Call& call) {
  const Tensor& x = call.input(0);
  const Sizes pads = call.size_list("pads", 11, 1).value_or(Sizes{});
  const Axes axes = call.has_input(3) ? call.input_integers(3) : axis_range(0, x.rank());
  if (pads.size() != 2 * axes.size())
    fail("{} axes need {} pads, but it has {}", axes.size(), 2 * axes.size(), pads.size());
  axis_mask(axes, x.rank());
  const PadOptions options = pad_options(call);
  if (any_varies(pads) && options.mode == PadMode::constant &&
      std::ranges::all_of(pads, [](const Size& count) { return count >= 0; }))
    return pad_by_joining(x, axes, pads, options);
  Integers before(x.rank());
  Integers after(x.rank());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    before[normal_axis(axes[i], x.rank())] = pads[i].pinned();
    after[normal_axis(axes[i], x.rank())] = pads[axes.size() + i].pinned();
  }
  if (options.mode != PadMode::constant) return pad(x, before, after, options);

  // A crop at one end may go on into the padding at the other.
  for (std::int64_t axis = 0; axis < x.rank(); ++axis) {
    for (auto [crop, other] : {std::pair(&before[axis], &after[axis]), std::pair(&after[axis], &before[axis])}) {
      if (*crop >= 0) continue;
      if (-*crop <= followed_dim(x, axis)) continue;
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
  const Sizes repeats = call.input_sizes(1);
  if (std::ssize(repeats) != x.rank()) fail("it has {} repeats for {} axes", repeats.size(), x.rank());
  for (std::int64_t axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis] == 1) continue;
    Sizes shape = followed_shape(x);
    Sizes repeated = shape;
    repeated.insert(repeated.begin() + axis, repeats[axis]);
    shape[axis] = shape[axis] * repeats[axis];
    x = reshape_to(expand_to(unsqueeze(x, axis), repeated), shape);
  }
  return x;
}

Outputs trace_center_crop_pad(Call& call) {
  Tensor x = call.input(0);
  const Shape sizes = call.input_integers(1);
  const Axes axes = call.find<Integers>("axes").value_or(axis_range(0, x.rank()));
  if (sizes.size() != axes.size()) fail("it has {} sizes for {} axes", sizes.size(), axes.size());
  axis_mask(axes, x.rank());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::int64_t growth = sizes[i] - x.dim(axes[i]);
    x = pad_axis(x, axes[i], growth / 2, growth - growth / 2);
  }
  return x;
}

Outputs trace_depth_to_space(Call& call) {
  const Tensor x = with_rank(call.input(0), 4, "input");
  const std::int64_t block = positive(call.require<std::int64_t>("blocksize"), "blocksize");
  const std::int64_t depth = x.dim(1) / product({block, block});
  const bool blocks_first = call.choice("mode", {"DCR", "CRD"}) == "DCR";
  const Shape channels = blocks_first ? Shape{block, block, depth} : Shape{depth, block, block};
  const Tensor blocks = reshape(x, joined({x.dim(0)}, joined(channels, sizes_of(x, 2))));
  return reshape(permute(blocks, blocks_first ? Axes{0, 3, 4, 1, 5, 2} : Axes{0, 1, 4, 2, 5, 3}),
                 {x.dim(0), depth, x.dim(2) * block, x.dim(3) * block});
}

Outputs trace_space_to_depth(Call& call) {
  const Tensor x = with_rank(call.input(0), 4, "input");
  const std::int64_t block = positive(call.require<std::int64_t>("blocksize"), "blocksize");
  const bool blocks_first = call.choice("mode", {"DCR", "CRD"}) == "DCR";
  const Tensor blocks = reshape(x, {x.dim(0), x.dim(1), x.dim(2) / block, block, x.dim(3) / block, block});
  return reshape(permute(blocks, blocks_first ? Axes{0, 3, 5, 1, 2, 4} : Axes{0, 1, 3, 5, 2, 4}),
                 {x.dim(0), x.dim(1) * block * block, blocks.dim(2), blocks.dim(4)});
}

constexpr Operator copy_table[] = {
    {"CenterCropPad", 18, trace_center_crop_pad}, {"Concat", 7, trace_concat},
    {"DepthToSpace", 7, trace_depth_to_space},    {"Pad", 7, trace_pad},
    {"SpaceToDepth", 7, trace_space_to_depth},    {"Tile", 7, trace_tile},
};

}  // namespace

Operators copy_operators() { return copy_table; }

}  // namespace rabbet::detail::onnx
