#include <cmath>
#include <unordered_map>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// product + bias, where the product is a conv or a matmul with a constant weight, and the bias a constant a channel.
struct Affine {
  NodeId product = no_node;
  NodeId bias = no_node;
};

size_t channel_axis(const Node& product) { return product.is<Conv>() ? 1 : product.shape.size() - 1; }

bool varies_only_by_channel(const Node& factor, const Node& product) {
  const size_t missing = product.shape.size() - factor.shape.size();
  for (size_t axis = 0; axis < factor.shape.size(); ++axis) {
    if (factor.shape[axis] != 1 && axis + missing != channel_axis(product)) return false;
  }
  return factor.dtype == product.dtype;
}

class Folder {
 public:
  Folder(const Graph& graph, Precision precision)
      : graph_(graph),
        widest_exponent_(precision == Precision::f16 ? 6 : 40),
        uses_(graph.use_counts()),
        constant_(graph.constant_nodes()) {}

  NodeId operator()(Graph& out, Node& node, NodeId old) {
    if (constant_[old] || !is_floating(node.dtype)) return out.append(std::move(node));
    if (node.role() == Role::contraction && constant_[graph_[old].operands[1]]) {
      return remember(out, {out.append(std::move(node))}, {}, old);
    }
    if (node.is<Elementwise>() && node.operands.size() == 2) {
      for (const size_t side : {0, 1}) {
        if (const NodeId folded = fold(out, node, old, side); folded != no_node) return folded;
      }
    }
    return out.append(std::move(node));
  }

 private:
  /// Tries operand `side` as the affine one.
  NodeId fold(Graph& out, const Node& node, NodeId old, size_t side) {
    const auto found = affine_.find(node.operands[side]);
    if (found == affine_.end() || out[found->first].spec() != node.spec()) return no_node;
    const Affine affine = found->second;
    const NodeId other = node.operands[1 - side];
    if (!constant_[graph_[old].operands[1 - side]]) return merge_biases(out, node, affine, other);
    if (!varies_only_by_channel(out[other], out[affine.product])) return no_node;

    const Fn fn = node.as<Elementwise>().fn;
    // Narrow weights would be rounded a second time.
    if (is_narrow(node.dtype) && (fn != Fn::add || affine.bias != no_node)) return no_node;
    if (fn == Fn::add || (fn == Fn::subtract && side == 0)) {
      const NodeId shift = fn == Fn::add ? other : out.add(Fn::negative, {other});
      const NodeId bias = affine.bias == no_node ? shift : out.add(Fn::add, {affine.bias, shift});
      return remember(out, {affine.product, bias}, node.label, old);
    }
    // A divisor may hold zeros, and infinite weights would turn an infinite result into NaN.
    const std::optional<double> number = out.literal_value(other);
    if (fn != Fn::multiply && (fn != Fn::divide || side != 0 || !number)) return no_node;
    if (number && !(std::abs(std::log2(std::abs(*number))) <= widest_exponent_)) return no_node;

    Node product = out[affine.product];
    Shape along_outputs(out.operand(product, 1).shape.size(), 1);
    const auto* conv = std::get_if<Conv>(&product.op);
    if (conv != nullptr && conv->transposed && conv->groups > 1) return no_node;
    along_outputs[conv == nullptr ? along_outputs.size() - 1 : conv->transposed ? 1 : 0] = out[other].size();
    product.operands[1] = out.add(fn, {product.operands[1], out.add_reshape(other, along_outputs)});
    const NodeId bias = affine.bias == no_node ? no_node : out.add(fn, {affine.bias, other});
    return remember(out, {out.append(std::move(product)), bias}, node.label, old);
  }

  /// Two branches that meet need one bias, which leaves the second with no epilogue at all.
  NodeId merge_biases(Graph& out, const Node& node, const Affine& first, NodeId other) {
    const auto found = affine_.find(other);
    if (!node.is(Fn::add) || found == affine_.end() || out[other].spec() != node.spec()) return no_node;
    const Affine second = found->second;
    if (first.bias == no_node || second.bias == no_node ||
        channel_axis(out[first.product]) != channel_axis(out[second.product])) {
      return no_node;
    }
    const NodeId bias = out.add(Fn::add, {first.bias, second.bias});
    const NodeId biased = out.add(Fn::add, {first.product, bias}, out.operand(node, 0).label);
    return out.add(Fn::add, {biased, second.product}, node.label);
  }

  NodeId remember(Graph& out, const Affine& affine, const std::string& label, NodeId old) {
    const NodeId value =
        affine.bias == no_node ? affine.product : out.add(Fn::add, {affine.product, affine.bias}, label);
    if (uses_[old] == 1) affine_[value] = affine;
    return value;
  }

  const Graph& graph_;
  double widest_exponent_;  ///< Of a number that leaves ordinary weights within the range of their type.
  std::vector<int> uses_;
  std::vector<bool> constant_;
  std::unordered_map<NodeId, Affine> affine_;  ///< Only values with one reader, which is then free to change them.
};

}  // namespace

Graph fold_scales(const Graph& graph, Precision precision) { return rewrite(graph, Folder(graph, precision)); }

}  // namespace rabbet::detail
