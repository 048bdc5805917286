// The weight gradient of a first layer has 4 channels to a tap, where a tile takes 64. A copy of the image makes
// channels of the taps across, and of as many rows as a stride has. The taps that fill these up are sliced away.
#include <algorithm>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

constexpr int64_t thin_channels = 4;
constexpr int64_t tile_channels = 64;

struct Folding {
  explicit Folding(const ConvWeightGradient& op)
      : columns(round_up(op.filter[1], 2)),
        rows(op.filter[0] * columns * thin_channels <= tile_channels ? op.filter[0] : op.window.stride[0]),
        taps(ceil_div(op.filter[0], rows)) {}

  int64_t width() const { return rows * columns * thin_channels; }

  int64_t columns;
  int64_t rows;
  int64_t taps;  ///< Down, of what is left.
};

bool is_thin(const Graph& graph, const Node& node) {
  const auto* op = std::get_if<ConvWeightGradient>(&node.op);
  if (op == nullptr || !is_16bit_float(node.dtype) || op->groups > 1 || op->window.dilation != Shape{1, 1} ||
      node.shape[1] != thin_channels || node.shape[0] % 8 != 0 || graph.operand(node, 0).size() >= 1 << 28)
    return false;
  // With few filters, the copy would cost more than reading the gradient does.
  return Folding(*op).width() <= 2 * std::min(node.shape[0], tile_channels);
}

NodeId folded_image(Graph& out, const Node& node, const Folding& folding) {
  const Window& window = node.as<ConvWeightGradient>().window;
  const Shape result = out.operand(node, 1).shape;
  const Shape places{result[2] + folding.taps - 1, result[3], folding.rows, folding.columns};
  const auto number = [&](int64_t value) { return out.add_literal({.whole = value}, DType::i64); };
  const auto counted = [&](size_t axis) {
    Shape along(places.size(), 1);
    along[axis] = places[axis];
    return out.add_reshape(out.add(Iota{places[axis]}, {}), along);
  };
  const Pad pad{{0, 0, window.before[0], window.before[1]}, {0, 0, window.after[0], window.after[1]}};
  const NodeId laid_out = out.add_copy(node.operands[0], channels_last_strides(out.operand(node, 0).shape), node.label);
  const NodeId padded = out.add(pad, {laid_out, out.add_literal({}, node.dtype)}, node.label);
  const Shape image = out[padded].shape;
  const auto source = [&](size_t axis) {
    const NodeId place = out.add(Fn::fma, {counted(axis), number(window.stride[axis]), counted(axis + 2)});
    return out.add(Fn::minimum, {place, number(image[axis + 2] - 1)});
  };
  const NodeId pixel = out.add_cast(out.add(Fn::fma, {source(0), number(image[3]), source(1)}), DType::i32);
  const Axes order = channels_last_order(image.size());
  const NodeId pixels =
      out.add_reshape(out.add(Permute{order}, {padded}), {image[0], image[2] * image[3], thin_channels});
  const NodeId taken = out.add(Gather{1}, {pixels, out.add_reshape(pixel, {1, element_count(places), 1})}, node.label);
  return out.add(Permute{inverse_order(order)},
                 {out.add_reshape(taken, {image[0], places[0], places[1], folding.width()})});
}

NodeId folded_gradient(Graph& out, const Node& node) {
  const auto& op = node.as<ConvWeightGradient>();
  const Folding folding(op);
  const ConvWeightGradient folded{{{1, 1}, {1, 1}, {0, 0}, {0, 0}}, 1, {folding.taps, 1}};
  const NodeId sums = out.add(folded, {folded_image(out, node, folding), node.operands[1]}, node.label);
  const NodeId apart =
      out.add_reshape(sums, {node.shape[0], folding.rows, folding.columns, thin_channels, folding.taps});
  const NodeId filter = out.add_reshape(out.add(Permute{{0, 3, 4, 1, 2}}, {apart}),
                                        {node.shape[0], thin_channels, folding.taps * folding.rows, folding.columns});
  return out.add(Slice{3, 0, op.filter[1]}, {out.add(Slice{2, 0, op.filter[0]}, {filter})});
}

}  // namespace

Graph fold_thin_gradients(Graph graph) {
  if (std::ranges::none_of(graph.nodes, [&](const Node& node) { return is_thin(graph, node); })) return graph;
  return rewrite(std::move(graph), [](Graph& out, Node& node, NodeId /*old*/) {
    return is_thin(out, node) ? folded_gradient(out, node) : out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
