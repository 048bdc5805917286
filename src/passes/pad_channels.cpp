#include <algorithm>
#include <span>
#include <utility>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// A convolution with an odd count of filters takes more of them, if its result reaches another convolution. The work
/// in between then has the same channels, and no copy pads them. Any other reader gets a slice.
class ChannelPadder {
 public:
  ChannelPadder(const Graph& graph, Precision precision, const Target& target)
      : graph_(graph),
        precision_(precision),
        target_(target),
        is_network_(std::ranges::count_if(graph.nodes, &Node::is<Conv>) > 1),
        constant_(graph.constant_nodes()),
        uses_(graph.nodes.size(), Use::narrow),
        wide_(graph.nodes.size(), no_node) {
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (!constant_[id] && can_be_wide(graph[id])) uses_[id] = Use::unwanted;
    }
    for (NodeId id = graph.size(); id-- > 0;) {
      const bool is_summed = takes_vectors(graph[id]);
      if (!is_summed && uses_[id] < Use::passed_on) continue;
      for (const NodeId operand : images_of(graph[id])) {
        if (uses_[operand] != Use::narrow)
          uses_[operand] = std::max(uses_[operand], is_summed ? Use::summed : Use::passed_on);
      }
    }
  }

  NodeId operator()(Graph& out, Node& node, NodeId old) {
    const Node& original = graph_[old];
    if (node.is<ConvWeightGradient>()) return weight_gradient(out, node);
    const bool is_summed = takes_vectors(original);
    if (!is_summed && uses_[old] < Use::passed_on) return out.append(std::move(node));
    for (size_t i = 0; i < images_of(original).size(); ++i) {
      if (wide_[original.operands[i]] != no_node) node.operands[i] = wide_[original.operands[i]];
    }
    if (is_summed) {
      const int64_t channels = whole_vectors(out.operand(node, 0).shape[1]);
      for (NodeId& operand : node.operands) operand = padded_to(out, operand, 1, channels, node.label);
    }
    if (uses_[old] < Use::passed_on) return out.append(std::move(node));
    const NodeId wide = widened(out, std::move(node), is_summed);
    wide_[old] = uses_[old] == Use::summed ? zeroed(out, wide, original.shape[1], original.label) : wide;
    return out.add(Slice{1, 0, original.shape[1]}, {wide_[old]});
  }

 private:
  /// What becomes of a value's added channels.
  enum class Use : std::uint8_t { narrow, unwanted, passed_on, summed };

  static std::span<const NodeId> images_of(const Node& node) {
    return std::span(node.operands).first(node.is<Elementwise>() ? node.operands.size() : 1);
  }

  /// Tensor-core kernels load 8 channels at a time; those for a network's first layer load 4.
  static int64_t whole_vectors(int64_t channels) { return channels <= 4 ? 4 : round_up(channels, 8); }

  NodeId weight_gradient(Graph& out, Node& node) const {
    const int64_t channels = node.shape[1];
    if (node.as<ConvWeightGradient>().groups > 1 || !will_be_16bit(node.dtype, precision_)) return out.append(node);
    const NodeId image = padded_to(out, node.operands[0], 1, whole_vectors(channels), node.label);
    return out.add(Slice{1, 0, channels}, {out.add(node.op, {image, node.operands[1]}, node.label)});
  }

  bool takes_vectors(const Node& node) const {
    const auto* conv = std::get_if<Conv>(&node.op);
    if (conv == nullptr || conv->groups > 1 || conv->transposed || conv->widens || is_patch_embedding(graph_, node))
      return false;
    if (will_be_16bit(node.dtype, precision_)) return !(target_.has_mma_sync && has_taps_to_fold(graph_, node));
    // In f32, a small or a single convolution is better off with `direct`, and no copy.
    const Node& weights = graph_.operand(node, 1);
    return node.dtype == DType::f32 && target_.has_mma_sync && is_network_ && weights.shape[1] % 4 != 0 &&
           weights.shape[1] > 1 && weights.size() >= 4096 && node.size() >= 1 << 20;
  }

  bool can_be_wide(const Node& node) const {
    if (node.shape.size() < 3 || node.shape[1] == 1 || node.shape[1] % 8 == 0 || !is_floating(node.dtype) ||
        !node.strides.empty() || node.operands.empty()) {
      return false;
    }
    const auto is_wide = [&](NodeId id) {
      return uses_[id] != Use::narrow && graph_[id].shape.size() == node.shape.size() &&
             graph_[id].shape[1] == node.shape[1];
    };
    if (const auto* conv = std::get_if<Conv>(&node.op)) {
      const bool is_depthwise = !conv->transposed && conv->groups == node.shape[1] && is_wide(node.operands[0]);
      return constant_[node.operands[1]] && (is_depthwise || takes_vectors(node));
    }
    const auto can_follow = [&](NodeId id) {
      const int64_t axis = std::ssize(graph_[id].shape) + 1 - std::ssize(node.shape);
      return constant_[id] || axis < 0 || graph_[id].shape[axis] == 1;
    };
    if (node.is<Elementwise>()) {
      return std::ranges::any_of(node.operands, is_wide) &&
             std::ranges::all_of(node.operands, [&](NodeId id) { return is_wide(id) || can_follow(id); });
    }
    const bool moves_pixels =
        node.is<Pool>() || (node.is<Gather>() && node.as<Gather>().axis > 1 && graph_.operand(node, 1).shape[1] == 1);
    return moves_pixels && is_wide(node.operands[0]);
  }

  static NodeId widened(Graph& out, Node node, bool is_summed) {
    const int64_t channels = std::exchange(node.shape[1], round_up(node.shape[1], 8));
    if (auto* conv = std::get_if<Conv>(&node.op)) {
      node.operands[1] = padded_to(out, node.operands[1], 0, node.shape[1], node.label);
      if (!is_summed) conv->groups = node.shape[1];
    }
    for (NodeId& id : node.operands) {
      const int64_t axis = std::ssize(out[id].shape) + 1 - std::ssize(node.shape);
      if (node.is<Elementwise>() && axis >= 0 && out[id].shape[axis] == channels)
        id = padded_to(out, id, axis, node.shape[1], node.label);
    }
    return out.append(std::move(node));
  }

  /// Zero filters make NaN of an infinity, and so may the epilogue of a zero.
  static NodeId zeroed(Graph& out, NodeId image, int64_t channels, const std::string& label) {
    Shape along(out[image].shape.size() - 1, 1);
    along[0] = out[image].shape[1];
    const NodeId channel = out.add_reshape(out.add(Iota{along[0]}, {}), along);
    const NodeId is_real = out.add(Fn::less, {channel, out.add_literal({.whole = channels}, DType::i64)});
    return out.add(Fn::where, {is_real, image, out.add_literal({}, out[image].dtype)}, label);
  }

  const Graph& graph_;
  Precision precision_;
  const Target& target_;
  bool is_network_;
  std::vector<bool> constant_;
  std::vector<Use> uses_;
  std::vector<NodeId> wide_;
};

}  // namespace

Graph pad_channels(const Graph& graph, Precision precision, const Target& target) {
  return rewrite(graph, ChannelPadder(graph, precision, target));
}

Graph pad_products(Graph graph) {
  const std::vector<bool> constant = graph.constant_nodes();
  return rewrite(graph, [&](Graph& out, Node& node, NodeId old) {
    if (!node.is<MatMul>() || !is_16bit_float(node.dtype) || !constant[graph[old].operands[1]])
      return out.append(std::move(node));
    const Shape weights = out.operand(node, 1).shape;
    // The copy of the rows must be small beside the product.
    if (weights.size() == 2 && weights[0] % 8 != 0 && weights[1] >= 128 && node.size() >= 1 << 18) {
      const NodeId rows = with_whole_vectors(out, node.operands[0], node.label);
      const int64_t depth = out[rows].shape.back();
      node.operands = {out.add_copy(rows, row_major_strides(out[rows].shape), node.label),
                       padded_to(out, node.operands[1], 0, depth, node.label)};
    }
    return out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
