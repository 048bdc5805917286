// Taps that meet copies of one pixel can be added up first. After a doubling, a 3x3 filter then takes 4 products for
// each result in place of 9, and the enlarged image is never stored.
#include <algorithm>

#include "passes/constant_indices.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// How often a gather repeats each place along a spatial axis, or 0.
int64_t repeats_of(const Graph& graph, const Node& gather) {
  const int64_t axis = gather.as<Gather>().axis;
  const Node& image = graph.operand(gather, 0);
  const int64_t size = gather.shape[axis];
  if (axis < 2 || graph.operand(gather, 1).size() != size || size % image.shape[axis] != 0) return 0;
  return counts_up(graph, gather.operands[1], size / image.shape[axis]) ? size / image.shape[axis] : 0;
}

/// Those of the transposed convolution: reversed, with each tap spread over `factors` places.
NodeId summed_weights(Graph& out, const Node& conv, const Shape& factors) {
  const size_t rank = conv.shape.size();
  Axes order = row_major_order(rank);
  std::swap(order[0], order[1]);
  NodeId weights = out.add_cast(out.add(Permute{order}, {conv.operands[1]}), DType::f32, conv.label);
  for (int64_t axis = 2; axis < std::ssize(order); ++axis) {
    const int64_t taps = out[weights].shape[axis];
    const NodeId reversed = out.add(Slice{axis, taps - 1, taps, -1}, {weights});
    for (int64_t shift = 0; shift < factors[axis - 2]; ++shift) {
      Pad pad{Shape(rank), Shape(rank)};
      pad.before[axis] = shift;
      pad.after[axis] = factors[axis - 2] - 1 - shift;
      const NodeId shifted = out.add(pad, {reversed, out.add_literal({}, DType::f32)}, conv.label);
      weights = shift == 0 ? shifted : out.add(Fn::add, {weights, shifted}, conv.label);
    }
  }
  return out.add_cast(weights, conv.dtype, conv.label);
}

NodeId folded_upsampling(Graph& out, const Node& node) {
  Conv conv = node.as<Conv>();
  Window& window = conv.window;
  const Shape filter = out.operand(node, 1).shape;
  const Shape ones(window.stride.size(), 1);
  if (conv.transposed || conv.groups > 1 || window.stride != ones || window.dilation != ones || filter[1] % 8 != 0)
    return no_node;
  NodeId image = node.operands[0];
  for (; out[image].is<Gather>(); image = out[image].operands[0]) {
    const int64_t axis = out[image].as<Gather>().axis;
    const int64_t repeats = repeats_of(out, out[image]);
    // Then all phases have as many taps, and are one convolution.
    if (repeats < 2 || window.stride[axis - 2] > 1 || filter[axis] == 1 || (filter[axis] - 1) % repeats != 0) break;
    window.stride[axis - 2] = repeats;
  }
  // The summed filter is larger, which does not pay where reading it is the limit.
  const bool is_bound_by_weights = element_count(filter) > 1 << 20 && out[image].size() / filter[1] < 512;
  if (window.stride == ones || is_bound_by_weights) return no_node;
  for (size_t i = 0; i < ones.size(); ++i) {
    for (int64_t* padding : {&window.before[i], &window.after[i]}) {
      *padding = filter[i + 2] - 1 - *padding;
      if (*padding < 0) return no_node;
    }
  }
  conv.transposed = true;
  conv.output_padding = Shape(ones.size());
  return out.add(conv, {image, summed_weights(out, node, window.stride)}, node.label);
}

}  // namespace

Graph fold_upsampling(Graph graph, const CompileOptions& options) {
  const auto may_fold = [&](const Graph& owner, const Node& node) {
    return node.is<Conv>() && owner.operand(node, 0).is<Gather>() && will_be_16bit(node.dtype, options.precision) &&
           !contains(options.keep_f32, node.label);
  };
  if (std::ranges::none_of(graph.nodes, [&](const Node& node) { return may_fold(graph, node); })) return graph;
  const std::vector<bool> constant = graph.constant_nodes();
  return rewrite(graph, [&](Graph& out, Node& node, NodeId old) {
    const NodeId folded =
        may_fold(out, node) && constant[graph[old].operands[1]] ? folded_upsampling(out, node) : no_node;
    return folded != no_node ? folded : out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
