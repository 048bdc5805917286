// Every rewrite here is exact.
#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "passes/codes.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

constexpr int deepest_hoist = 4;

bool is_max_pool(const Node& node) { return node.is<Pool>() && node.as<Pool>().kind == Pooling::max; }

/// How many of its first operands a node only moves or picks from.
size_t moved_operands(const Node& node) {
  if (node.is<Concat>()) return node.operands.size();
  return node.role() == Role::view || node.is<Gather>() || is_max_pool(node) ? 1 : 0;
}

/// Whether quantising by it keeps the order, and undoes dequantising.
bool is_ordinary_scale(std::optional<double> scale) { return scale && *scale > 0x1p-100 && *scale < 0x1p100; }

class Carrier {
 public:
  explicit Carrier(const Graph& graph) : uses_(graph.use_counts()), constant_(graph.constant_nodes()) {}

  NodeId operator()(Graph& out, Node& node, NodeId old) {
    NodeId result = no_node;
    if (const auto* given = constant_[old] ? nullptr : quantization_in(out, node); given && given->size() == 3) {
      const std::vector<NodeId> operands = *given;
      if (is_ordinary_scale(out.literal_value(operands[1])) && out.literal_value(operands[2]))
        result = quantized(out, operands[0], operands[1], operands[2], node, deepest_hoist);
    } else if (!constant_[old] && moved_operands(node) > 0) {
      result = on_codes(out, node);
    }
    if (result == no_node) result = with_zero_at_zero(out, with_twin(out, out.append(std::move(node))));
    shared_.resize(out.nodes.size());
    shared_[result] = shared_[result] || uses_[old] > 1;
    return result;
  }

 private:
  static bool are_equal(const Graph& out, NodeId a, NodeId b) {
    return a == b ||
           (a != no_node && b != no_node && out.literal_value(a) && out.literal_value(a) == out.literal_value(b));
  }

  /// The same work on the codes of its operands, or no_node.
  NodeId on_codes(Graph& out, const Node& node) {
    std::optional<Codes> first;
    std::vector<NodeId> operands = node.operands;
    for (NodeId& operand : std::span(operands).first(moved_operands(node))) {
      const std::optional<Codes> part = codes_in(out, operand);
      if (!first) first = part;
      if (!part || !first || part->scale == no_node || !out[part->scale].shape.empty() ||
          !out[part->zero].shape.empty() || out[part->codes].dtype != out[first->codes].dtype ||
          !are_equal(out, part->scale, first->scale) || !are_equal(out, part->zero, first->zero)) {
        return no_node;
      }
      operand = part->codes;
    }
    if (!first || (is_max_pool(node) &&
                   (is_floating(out[first->codes].dtype) || !is_ordinary_scale(out.literal_value(first->scale))))) {
      return no_node;
    }
    first->codes = with_twin(out, out.add(node.op, operands, node.label));
    return decoded(out, *first, node.dtype, node.label);
  }

  /// Quantises before a pool or a concat, where a product's epilogue can do it.
  NodeId quantized(Graph& out, NodeId x, NodeId scale, NodeId zero, const Node& cast, int depth) {
    const std::optional<Codes> codes = out[x].is(Fn::dequantize) ? codes_in(out, x) : std::nullopt;
    if (codes && are_equal(out, codes->scale, scale)) {
      const NodeId same = out[codes->codes].dtype == cast.dtype ? codes->codes : twin_of(codes->codes);
      const double shift = out[codes->codes].dtype == cast.dtype ? 0 : shift_to_twin(cast.dtype);
      if (same != no_node && out.literal_value(codes->zero) == out.literal_value(zero).value_or(NAN) + shift)
        return same;
    }
    if (Node source = out[x]; depth > 0 && !shared_[x] && (is_max_pool(source) || source.is<Concat>())) {
      for (NodeId& part : source.operands) part = quantized(out, part, scale, zero, cast, depth - 1);
      return with_twin(out, out.add(source.op, source.operands, source.label));
    }
    const auto as = [&](DType dtype, double shift) {
      const NodeId point = out.add_literal(to_value(out.literal_value(zero).value_or(0) + shift, dtype), dtype);
      const NodeId steps =
          out.add(Elementwise{Fn::quantize, DType::f32}, {x, out.add_reshape(scale, {}), point}, cast.label);
      return out.add_cast(steps, dtype, cast.label);
    };
    return paired(as(cast.dtype, 0), as(cast.dtype == DType::i8 ? DType::u8 : DType::i8, shift_to_twin(cast.dtype)));
  }

  // A value's twin has the other sign, and lies 128 away. Those that nothing comes to read are pruned.

  static double shift_to_twin(DType from) { return from == DType::i8 ? 128 : -128; }
  NodeId twin_of(NodeId id) const { return twins_.contains(id) ? twins_.at(id) : no_node; }
  NodeId paired(NodeId id, NodeId twin) { return twins_[id] = twin, twins_[twin] = id; }

  NodeId with_twin(Graph& out, NodeId id) {
    if (moved_operands(out[id]) == 0 || !is_8bit_integer(out[id].dtype)) return id;
    Node node = out[id];
    for (NodeId& operand : std::span(node.operands).first(moved_operands(node))) operand = twin_of(operand);
    return contains(node.operands, no_node) ? id : paired(id, out.add(node.op, node.operands, node.label));
  }

  /// A zero point of 0 needs no correction, and is what a convolution pads with.
  NodeId with_zero_at_zero(Graph& out, NodeId id) const {
    std::optional<Codes> codes = out[id].is(Fn::cast) ? std::nullopt : codes_in(out, id);
    if (!codes || twin_of(codes->codes) == no_node ||
        out.literal_value(codes->zero) != -shift_to_twin(out[codes->codes].dtype)) {
      return id;
    }
    codes->codes = twin_of(codes->codes);
    codes->zero = out.add_literal({}, out[codes->codes].dtype);
    return decoded(out, *codes, out[id].dtype, std::string(out[id].label));
  }

  std::vector<int> uses_;
  std::vector<bool> constant_;
  std::vector<bool> shared_;  ///< By new node.
  std::unordered_map<NodeId, NodeId> twins_;
};

}  // namespace

Graph carry_codes(Graph graph) {
  Carrier carrier(graph);
  return rewrite(std::move(graph), std::ref(carrier));
}

}  // namespace rabbet::detail
