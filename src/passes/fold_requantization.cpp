// An epilogue in 8 bits has half the time for each element that one in f16 has, so every instruction counts.
#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "passes/codes.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

constexpr int longest_chain = 8;

bool is_moderate(double scale) { return scale > 0x1p-48 && scale < 0x1p48; }

/// The dequantisations whose codes should never reach memory: nothing else reads those, and the work after them can
/// stay in the kernel that makes them.
std::vector<bool> round_trips(const Graph& graph, const std::vector<int>& uses) {
  std::vector<NodeId> last_step(graph.nodes.size(), no_node);  // that elementwise work could follow
  std::vector<bool> found(graph.nodes.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.role() > Role::elementwise) last_step[id] = id;
    for (const NodeId operand : node.operands) last_step[id] = std::max(last_step[id], last_step[operand]);
    for (const NodeId operand : node.operands) {
      if (node.role() != Role::contraction && !node.is<Pad>() && last_step[id] != last_step[operand])
        found[operand] = false;
    }
    found[id] = (node.is(Fn::dequantize) || node.is(Fn::subtract)) && uses[node.operands[0]] == 1;
  }
  return found;
}

class Requantizer {
 public:
  Requantizer(const Graph& graph, const Target& target)
      : on_gpu_(target.is_gpu()),
        uses_(graph.use_counts()),
        was_constant_(graph.constant_nodes()),
        round_trips_(round_trips(graph, uses_)) {}

  NodeId operator()(Graph& out, Node& node, NodeId old) {
    out_ = &out;
    label_ = node.label;
    NodeId result = was_constant_[old] ? no_node : folded(node, old);
    if (result == no_node) result = out.append(std::move(node));
    facts_.resize(out.nodes.size());
    facts_[result] = {was_constant_[old], uses_[old] > 1};
    return result;
  }

 private:
  struct Facts {
    bool constant = false;
    bool shared = false;
  };

  Facts facts(NodeId id) const { return id < std::ssize(facts_) ? facts_[id] : Facts{}; }
  bool is_constant(NodeId id) const { return facts(id).constant || (*out_)[id].is<Literal>(); }
  NodeId number(double value) const { return out_->add_literal({.real = value}, DType::f32); }

  NodeId apply(Fn fn, std::vector<NodeId> operands, DType dtype = DType::f32) {
    const bool constant = std::ranges::all_of(operands, [&](NodeId id) { return is_constant(id); });
    const NodeId id = out_->add(Elementwise{fn, DType::f32}, std::move(operands), label_);
    (*out_)[id].dtype = dtype;
    facts_.resize(out_->nodes.size());
    facts_[id].constant = constant;
    return id;
  }

  NodeId folded(const Node& node, NodeId old) {
    if (!node.is<Elementwise>() || !node.strides.empty()) return no_node;
    if (const auto* operands = quantization_in(*out_, node)) return quantized(*operands, node.dtype);
    if (node.is(Fn::add) && compute_type(node.dtype) == DType::f32) return with_residual(node);
    if (const auto known = centred_.find(node.operands[0]);
        round_trips_[old] && known != centred_.end() && is_floating(node.dtype) &&
        out_->literal_value(node.operands.back()) == known->second.zero) {
      return node.is(Fn::subtract) ? out_->add_cast(known->second.value, node.dtype, label_)
                                   : scaled(known->second.value, node.operands[1], node.dtype);
    }
    if (!node.is(Fn::dequantize)) return no_node;
    const bool is_plain = out_->literal_value(node.operands[2]) == 0.0 && !is_8bit_number(out_->operand(node, 0).dtype);
    return is_plain ? apply(Fn::multiply, {node.operands[0], node.operands[1]}, node.dtype) : no_node;
  }

  NodeId scaled(NodeId centred, NodeId scale, DType dtype) {
    std::vector<NodeId> operands = (*out_)[centred].operands;
    if (!(*out_)[centred].is(Fn::round_to_byte) || !is_moderate(out_->literal_value(scale).value_or(0)))
      return apply(Fn::multiply, {centred, scale}, dtype);
    operands[1] = apply(Fn::multiply, {operands[1], scale});
    return apply(Fn::round_to_byte, operands, dtype);
  }

  /// Codes that only this dequantisation reads can stay the bytes that they were rounded to.
  void read_as_bytes(std::vector<NodeId>& operands) {
    const auto known = centred_.find(operands[0]);
    const std::optional<double> zero = out_->literal_value(operands[2]);
    if (known == centred_.end() || facts(operands[0]).shared || !zero ||
        !(*out_)[known->second.value].is(Fn::round_to_byte))
      return;
    const std::vector<NodeId> rounding = (*out_)[known->second.value].operands;
    const double sign = out_->literal_value(rounding[1]).value_or(1);
    operands = {out_->add_cast(apply(Fn::round, {rounding[0]}), DType::u8, label_),
                apply(Fn::multiply, {operands[1], rounding[1]}),
                number(out_->literal_value(rounding[2]).value_or(0) + sign * (*zero - known->second.zero))};
  }

  /// x - amount.
  NodeId lowered(NodeId x, NodeId amount) {
    const Node node = (*out_)[x];
    if (!node.is(Fn::round_to_byte) || node.dtype != DType::f32 || facts(x).shared || !is_constant(amount))
      return apply(Fn::subtract, {x, amount});
    const NodeId zero = apply(Fn::add, {node.operands[2], apply(Fn::divide, {amount, node.operands[1]})});
    return apply(Fn::round_to_byte, {node.operands[0], node.operands[1], zero});
  }

  /// An epilogue holds only what follows from its product, so the residual's codes join it as they are.
  NodeId with_residual(const Node& sum) {
    for (const size_t side : {1, 0}) {
      Node codes = out_->operand(sum, side);
      NodeId other = sum.operands[1 - side];
      if (!codes.is(Fn::dequantize) || is_constant(sum.operands[side]) || is_constant(other) ||
          (*out_)[other].shape != sum.shape || !is_8bit_number(out_->operand(codes, 0).dtype))
        continue;
      if (!facts(sum.operands[side]).shared) read_as_bytes(codes.operands);
      const NodeId scale = codes.operands[1];
      if (const NodeId zero = codes.operands[2]; out_->literal_value(zero) != 0.0)
        other = lowered(other, apply(Fn::multiply, {zero, scale}));
      return apply(Fn::fma, {codes.operands[0], scale, other}, sum.dtype);
    }
    return no_node;
  }

  /// x / scale, with the division in the constants that x is made with. Else no_node.
  NodeId divided(NodeId x, NodeId scale, int depth = longest_chain) {
    if (is_constant(x)) return apply(Fn::divide, {x, scale});
    const Node node = (*out_)[x];
    if (depth == 0 || facts(x).shared || !node.is<Elementwise>() || !node.strides.empty() ||
        compute_type(node.dtype) != DType::f32)
      return no_node;
    std::vector<size_t> places;
    if (node.is(Fn::multiply) || node.is(Fn::fma) || node.is(Fn::dequantize) || node.is(Fn::round_to_byte)) {
      if (!is_constant(node.operands[1])) return no_node;
      places = node.is(Fn::fma) ? std::vector<size_t>{1, 2} : std::vector<size_t>{1};
    } else if (node.is(Fn::add) || node.is(Fn::subtract) || node.is(Fn::relu) || node.is(Fn::clip)) {
      while (places.size() < node.operands.size()) places.push_back(places.size());
    }
    std::vector<NodeId> operands = node.operands;
    for (const size_t i : places) operands[i] = divided(operands[i], scale, depth - 1);
    if (places.empty() || contains(operands, no_node)) return no_node;
    // One of a sum's two products reaches memory, where it should be no wider than it was.
    if (node.is(Fn::add) && !is_constant(operands[0]) && !is_constant(operands[1])) {
      for (const size_t i : places) (*out_)[operands[i]].dtype = out_->operand(node, i).dtype;
    }
    return apply(node.as<Elementwise>().fn, operands);
  }

  /// x * sign + offset, in the constants that x is made with where it has a scale and a bias.
  NodeId shifted(NodeId x, double sign, double offset) {
    const auto is_own = [&](NodeId id, Fn fn) {
      const Node& node = (*out_)[id];
      return node.is(fn) && node.dtype == DType::f32 && !facts(id).shared && is_constant(node.operands[1]);
    };
    if (!is_own(x, Fn::add) || !is_own((*out_)[x].operands[0], Fn::multiply))
      return apply(Fn::fma, {x, number(sign), number(offset)});
    const NodeId bias = (*out_)[x].operands[1];
    const std::vector<NodeId> factors = out_->operand((*out_)[x], 0).operands;
    const NodeId product = apply(Fn::multiply, {factors[0], apply(Fn::multiply, {factors[1], number(sign)})});
    return apply(Fn::add, {product, apply(Fn::fma, {bias, number(sign), number(offset)})});
  }

  /// A GPU's division has branches. Where the quotient is small, one correction of a product gives its bits.
  NodeId quotient(NodeId x, double scale) {
    const NodeId finite = apply(Fn::clip, {x, number(-512 * scale), number(512 * scale)});
    const NodeId guess = apply(Fn::multiply, {finite, number(1 / scale)});
    return apply(Fn::fma, {apply(Fn::fma, {guess, number(-scale), finite}), number(1 / scale), guess});
  }

  /// The operands are a copy, since the graph grows.
  NodeId quantized(std::vector<NodeId> operands, DType dtype) {  // NOLINT(performance-unnecessary-value-param)
    const NodeId x = operands[0];
    const double scale = out_->literal_value(operands[1]).value_or(0);
    const std::optional<double> zero = is_floating(dtype) ? 0 : out_->literal_value(operands[2]);
    if (!zero || !is_moderate(scale)) return no_node;
    NodeId steps = scale == 1 && (*out_)[x].dtype == DType::f32 ? x : no_node;
    if (steps == no_node && follows_product(x)) steps = divided(x, operands[1]);
    // A reciprocal may move a tie, which only a value that has been rounded anyway can afford.
    if (steps == no_node && follows_product(x) && (is_floating(dtype) || is_16bit_float((*out_)[x].dtype)))
      steps = apply(Fn::multiply, {x, number(1 / scale)});
    const bool is_exact = steps == no_node || steps == x;
    if (steps == no_node)
      steps = on_gpu_ && !is_floating(dtype) ? quotient(x, scale) : apply(Fn::divide, {x, operands[1]});
    if (is_floating(dtype)) return out_->add_cast(steps, dtype, label_);

    const double least = to_double(lowest_value(dtype), dtype) - *zero;
    if (least == 0 && (*out_)[steps].is(Fn::relu)) steps = (*out_)[steps].operands[0];
    NodeId centred = no_node;
    if (on_gpu_ && !is_exact) {
      // Ties go to even steps, so count them from the end of the range that is even.
      const double sign = std::fmod(least, 2) == 0 ? 1 : -1;
      const double end = sign > 0 ? least : least + 255;
      const NodeId from_end = least == 0 ? steps : shifted(steps, sign, -sign * end);
      centred = apply(Fn::round_to_byte, {from_end, number(sign), number(-sign * end)});
      if (*zero != 0) steps = apply(Fn::round_to_byte, {from_end, number(sign), number(-sign * (end + *zero))});
    } else {
      centred = apply(Fn::round_within, {steps, number(least), number(least + 255)});
      if (*zero != 0) steps = apply(Fn::add, {centred, number(*zero)});
    }
    const NodeId codes = out_->add_cast(apply(Fn::round, {steps}), dtype, label_);
    centred_[codes] = {centred, *zero};
    return codes;
  }

  /// Whether sums have rounded it, or a kernel's own order of work could.
  bool follows_product(NodeId id) {
    for (NodeId next = static_cast<NodeId>(after_product_.size()); next <= id; ++next) {
      const Node& node = (*out_)[next];
      const auto is_after = [&](NodeId operand) -> bool { return after_product_[operand]; };
      after_product_.push_back(node.role() == Role::contraction || std::ranges::any_of(node.operands, is_after));
    }
    return after_product_[id];
  }

  struct Centred {
    NodeId value;
    double zero;
  };

  bool on_gpu_;
  Graph* out_ = nullptr;
  std::string label_;
  std::vector<int> uses_;  ///< These three are by old node, and the others by new.
  std::vector<bool> was_constant_;
  std::vector<bool> round_trips_;
  std::vector<Facts> facts_;
  std::vector<bool> after_product_;
  std::unordered_map<NodeId, Centred> centred_;  ///< Codes less their zero point, as floats.
};

}  // namespace

Graph fold_requantization(Graph graph, const Target& target) {
  Requantizer requantizer(graph, target);
  return rewrite(std::move(graph), std::ref(requantizer));
}

}  // namespace rabbet::detail
