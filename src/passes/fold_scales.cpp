#include <cmath>
#include <unordered_map>

#include "passes/magnitude.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

/// product + bias, where the product is a conv or a matmul with a constant weight, and the bias a constant a channel.
struct Affine {
  NodeId product = no_node;
  NodeId bias = no_node;
  NodeId weights = no_node;  ///< As they were written.
  double gain = 1;           ///< The largest factor that has been folded into them.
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
      : graph_(graph), precision_(precision), uses_(graph.use_counts()), constant_(graph.constant_nodes()) {}

  NodeId operator()(Graph& out, Node& node, NodeId old) {
    if (constant_[old] || !is_floating(node.dtype)) return out.append(std::move(node));
    if (node.role() == Role::contraction && constant_[graph_[old].operands[1]]) {
      const NodeId weights = node.operands[1];
      return remember(out, {out.append(std::move(node)), no_node, weights}, {}, old);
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
    // 16-bit weights would be rounded a second time.
    if (is_16bit_float(node.dtype) && (fn != Fn::add || affine.bias != no_node)) return no_node;
    if (fn == Fn::add || (fn == Fn::subtract && side == 0)) {
      const NodeId shift = fn == Fn::add ? other : out.add(Fn::negative, {other});
      const NodeId bias = affine.bias == no_node ? shift : out.add(Fn::add, {affine.bias, shift});
      return remember(out, {affine.product, bias, affine.weights, affine.gain}, node.label, old);
    }
    // A divisor may hold zeros, and infinite weights would turn an infinite result into NaN.
    const std::optional<double> number = out.literal_value(other);
    if (fn != Fn::multiply && (fn != Fn::divide || side != 0 || !number)) return no_node;
    const double gain = affine.gain * (fn == Fn::divide ? std::abs(1 / *number) : largest_magnitude(out, other));
    if (!stays_in_range(out, affine.weights, gain)) return no_node;

    Node product = out[affine.product];
    Shape along_outputs(out.operand(product, 1).shape.size(), 1);
    const auto* conv = std::get_if<Conv>(&product.op);
    if (conv != nullptr && conv->transposed && conv->groups > 1) return no_node;
    along_outputs[conv == nullptr ? along_outputs.size() - 1 : conv->transposed ? 1 : 0] = out[other].size();
    product.operands[1] = out.add(fn, {product.operands[1], out.add_reshape(other, along_outputs)});
    const NodeId bias = affine.bias == no_node ? no_node : out.add(fn, {affine.bias, other});
    return remember(out, {out.append(std::move(product)), bias, affine.weights, gain}, node.label, old);
  }

  /// f32 and bf16 have room for any ordinary weight. In f16 the largest must stay finite, and far from subnormal.
  bool stays_in_range(const Graph& out, NodeId weights, double gain) const {
    if (!(std::abs(std::log2(gain)) <= 40)) return false;
    if (precision_ != Precision::f16 || out[weights].dtype != DType::f32) return true;
    const double largest = gain * largest_magnitude(out, weights);
    return largest <= 65504 && (gain >= 1 || largest >= 0x1p-10);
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
  Precision precision_;
  std::vector<int> uses_;
  std::vector<bool> constant_;
  std::unordered_map<NodeId, Affine> affine_;  ///< Only values with one reader, which is then free to change them.
};

}  // namespace

Graph fold_scales(const Graph& graph, Precision precision) { return rewrite(graph, Folder(graph, precision)); }

}  // namespace rabbet::detail
