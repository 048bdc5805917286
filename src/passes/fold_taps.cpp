// A K tile holds 64 channels of one tap, so the first layer of a video network would multiply mostly zeros. Its taps in
// depth and across become channels, in a copy of the image that a convolution over the rows alone then reads.
// A waveform is an image of one plane and one row.
#include <algorithm>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

constexpr int64_t most_channels = 4;
constexpr int64_t most_folded = 128;

/// [batch, channels, depth, height, width], with both folded axes cut to where the filter fits. Channels are last.
NodeId folded_image(Graph& out, const Node& conv, const Shape& filter, int64_t channels) {
  const Window& window = conv.as<Conv>().window;
  const NodeId zero = out.add_literal({}, conv.dtype);
  const auto number = [&](int64_t value) { return out.add_literal({.whole = value}, DType::i64); };
  const auto counted = [&](int64_t count, const Shape& shape) {
    return out.add_reshape(out.add(Iota{count}, {}), shape);
  };
  // One more column of zeros fills the channels up.
  const Pad pad{{0, 0, window.before[0], 0, window.before[2]}, {0, 0, window.after[0], 0, window.after[2] + 1}};
  const NodeId rows_first = out.add(Permute{{0, 3, 2, 1, 4}}, {out.add(pad, {conv.operands[0], zero}, conv.label)});
  const Shape padded = out[rows_first].shape;  // batch, height, depth, channels, width
  const NodeId lines = out.add_reshape(rows_first, {padded[0], 1, padded[1], 1, padded[2] * padded[3] * padded[4]});

  const NodeId channel = counted(channels, {channels});
  const auto digit = [&](int64_t below, int64_t base) {
    return out.add(Fn::remainder, {out.add(Fn::floor_divide, {channel, number(below)}), number(base)});
  };
  const auto source = [&](size_t axis, const Shape& along, NodeId tap) {
    const NodeId first = out.add(Fn::multiply, {counted(conv.shape[axis + 2], along), number(window.stride[axis])});
    return out.add(Fn::fma, {tap, number(window.dilation[axis]), first});
  };
  const NodeId plane = source(0, {1, conv.shape[2], 1, 1, 1}, digit(filter[1] * filter[4], filter[2]));
  const NodeId column = source(2, {conv.shape[4], 1}, digit(1, filter[4]));
  const NodeId line = out.add(Fn::fma, {plane, number(filter[1]), digit(filter[4], filter[1])});
  const NodeId is_real = out.add(Fn::less, {channel, number(filter[1] * filter[2] * filter[4])});
  const NodeId place =
      out.add(Fn::where, {is_real, out.add(Fn::fma, {line, number(padded[4]), column}), number(padded[4] - 1)});
  const NodeId taken = out.add(Gather{4}, {lines, out.add_cast(place, DType::i32)}, conv.label);
  return out.add(Permute{{0, 4, 1, 2, 3}}, {taken});
}

NodeId folded_conv(Graph& out, const Node& node) {
  const Shape filter = out.operand(node, 1).shape;
  const int64_t taps = filter[1] * filter[2] * filter[4];
  const int64_t channels = round_up(taps, 8);
  const NodeId weights =
      out.add_reshape(out.add(Permute{{0, 2, 1, 4, 3}}, {node.operands[1]}), {filter[0], taps, 1, filter[3], 1});
  const NodeId filled = padded_to(out, weights, 1, channels, node.label);
  Conv conv = node.as<Conv>();
  for (const size_t axis : {0, 2}) {
    conv.window.stride[axis] = conv.window.dilation[axis] = 1;
    conv.window.before[axis] = conv.window.after[axis] = 0;
  }
  return out.add(conv, {folded_image(out, node, filter, channels), filled}, node.label);
}

NodeId folded_line(Graph& out, Node line) {
  Conv conv = line.as<Conv>();
  for (Shape* sizes : {&conv.window.stride, &conv.window.dilation}) sizes->insert(sizes->begin(), 2, 1);
  for (Shape* sizes : {&conv.window.before, &conv.window.after}) sizes->insert(sizes->begin(), 2, 0);
  conv.output_padding = Shape(3);
  for (NodeId& id : line.operands) {
    const Shape shape = out[id].shape;
    id = out.add_reshape(id, {shape[0], shape[1], 1, 1, shape[2]});
  }
  const Node volume = out[out.add(conv, line.operands, line.label)];
  return out.add_reshape(folded_conv(out, volume), line.shape);
}

}  // namespace

bool has_taps_to_fold(const Graph& graph, const Node& node) {
  const auto* conv = std::get_if<Conv>(&node.op);
  const bool is_line = node.shape.size() == 3;
  if (conv == nullptr || conv->groups > 1 || conv->transposed || (node.shape.size() != 5 && !is_line)) return false;
  const Shape& filter = graph.operand(node, 1).shape;
  const int64_t taps = filter[2] * (is_line ? 1 : filter[4]);
  // With few filters, the copy would cost more than the result does.
  const int64_t copied = round_up(filter[1] * taps, 8) * (is_line ? 1 : conv->window.stride[1]);
  return filter[1] <= most_channels && taps > 1 && filter[1] * taps <= most_folded && copied <= 2 * filter[0] &&
         graph.operand(node, 0).size() < 1 << 28 && !is_patch_embedding(graph, node);
}

Graph fold_taps(Graph graph) {
  if (std::ranges::none_of(graph.nodes, [&](const Node& node) { return has_taps_to_fold(graph, node); })) return graph;
  return rewrite(std::move(graph), [](Graph& out, Node& node, NodeId /*old*/) {
    if (!is_16bit_float(node.dtype) || !has_taps_to_fold(out, node)) return out.append(std::move(node));
    return node.shape.size() == 3 ? folded_line(out, node) : folded_conv(out, node);
  });
}

}  // namespace rabbet::detail
