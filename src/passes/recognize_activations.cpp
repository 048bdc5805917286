// Exporters spell GELU and SiLU as products, in any order and with any grouping.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace rabbet::detail {
namespace {

class ActivationMatcher {
 public:
  ActivationMatcher(const Graph& graph, DType dtype) : graph_(graph), dtype_(dtype) {}

  /// The activation that `top` computes, and its operand.
  std::optional<std::pair<Fn, NodeId>> activation(const Node& top) const {
    for (const NodeId gate : nearby(top)) {
      const Node& node = graph_[gate];
      if ((node.is(Fn::sigmoid) || node.is(Fn::hard_sigmoid)) && is_product(top, 1, {node.operands[0], gate}))
        return std::pair(node.is(Fn::sigmoid) ? Fn::silu : Fn::hard_swish, node.operands[0]);
      const NodeId curve = without_one(node);
      if (curve == no_node || (!graph_[curve].is(Fn::erf) && !graph_[curve].is(Fn::tanh))) continue;
      const Node& argument = graph_.operand(graph_[curve], 0);
      for (const NodeId x : nearby(top)) {
        if (!is_product(top, 0.5, {x, gate})) continue;
        if (graph_[curve].is(Fn::erf) && is_product(argument, 1 / std::numbers::sqrt2, {x}))
          return std::pair(Fn::gelu, x);
        if (graph_[curve].is(Fn::tanh) && is_gelu_polynomial(argument, x)) return std::pair(Fn::gelu_tanh, x);
      }
    }
    return std::nullopt;
  }

 private:
  /// A node's operands, and theirs.
  std::vector<NodeId> nearby(const Node& node) const {
    std::vector<NodeId> ids = node.operands;
    for (const NodeId id : node.operands) ids.insert(ids.end(), graph_[id].operands.begin(), graph_[id].operands.end());
    return ids;
  }

  /// y, if the node is 1 + y.
  NodeId without_one(const Node& node) const {
    for (size_t side = 0; side < 2 && node.is(Fn::add); ++side) {
      if (graph_.literal_value(node.operands[side]) == 1.0) return node.operands[1 - side];
    }
    return no_node;
  }

  /// sqrt(2 / pi) * (x + 0.044715 * x^3).
  bool is_gelu_polynomial(const Node& node, NodeId x) const {
    return std::ranges::any_of(node.operands, [&](NodeId id) {
      const Node& sum = graph_[id];
      if (!sum.is(Fn::add) || std::ranges::count(sum.operands, x) != 1) return false;
      return is_product(node, std::sqrt(2 / std::numbers::pi), {id}) &&
             is_product(graph_.operand(sum, sum.operands[0] == x ? 1 : 0), 0.044715, {x, x, x});
    });
  }

  /// Whether a node multiplies exactly these factors and this number, up to the rounding of the number in a file.
  bool is_product(const Node& node, double number, std::vector<NodeId> factors) const {
    double found = 1;
    return take_factors(node, 4, factors, found) && factors.empty() &&
           std::abs(found / number - 1) < (dtype_ == DType::bf16  ? 4e-3
                                           : dtype_ == DType::f16 ? 1e-3
                                           : dtype_ == DType::f32 ? 2e-7
                                                                  : 1e-15);
  }

  bool take_factors(const Node& node, int depth, std::vector<NodeId>& factors, double& number) const {
    if (depth == 0 || !node.is<Elementwise>() || node.dtype != dtype_) return false;
    const NodeId first = node.operands[0];
    const double second = graph_.literal_value(node.operands.back()).value_or(0);
    std::vector<NodeId> terms;
    if (node.is(Fn::multiply)) terms = node.operands;
    if (node.is(Fn::square)) terms = {first, first};
    if (node.is(Fn::pow) && second == 3.0) terms = {first, first, first};
    if (node.is(Fn::divide) && second != 0) {
      terms = {first};
      number /= second;
    }
    return !terms.empty() && std::ranges::all_of(terms, [&](NodeId term) {
      if (const auto wanted = std::ranges::find(factors, term); wanted != factors.end()) {
        factors.erase(wanted);
        return true;
      }
      const std::optional<double> literal = graph_.literal_value(term);
      number *= literal.value_or(1);
      return literal || take_factors(graph_[term], depth - 1, factors, number);
    });
  }

  const Graph& graph_;
  DType dtype_;
};

/// Exporters spell atan2(y, x) as where(x < 0, where(y > 0, a + pi, a - pi), a), with a = atan(y / x). That is NaN at
/// the origin and -pi on the negative axis, where the model that they were given has 0 and pi. This gives y and x.
std::optional<std::vector<NodeId>> spelled_atan2(const Graph& graph, const Node& node) {
  if (!node.is(Fn::where) || !graph.operand(node, 1).is(Fn::where) || !graph.operand(node, 2).is(Fn::atan))
    return std::nullopt;
  const Node& left = graph.operand(node, 1);
  const Node& slope = graph.operand(graph.operand(node, 2), 0);
  const auto applies = [&](NodeId id, Fn fn, NodeId value, double number) {
    return graph[id].is(fn) && graph[id].operands[0] == value &&
           std::abs(graph.literal_value(graph[id].operands[1]).value_or(NAN) - number) <=
               (is_16bit_float(node.dtype) ? 4e-4 : 1e-7) * number;
  };
  const auto is_alike = [&](NodeId id) { return graph[id].dtype == node.dtype; };
  if (!slope.is(Fn::divide) || !std::ranges::all_of(slope.operands, is_alike)) return std::nullopt;
  const NodeId y = slope.operands[0];
  const bool matches =
      applies(node.operands[0], Fn::less, slope.operands[1], 0) &&
      (applies(left.operands[0], Fn::greater, y, 0) || applies(left.operands[0], Fn::greater_equal, y, 0)) &&
      applies(left.operands[1], Fn::add, node.operands[2], std::numbers::pi) &&
      applies(left.operands[2], Fn::subtract, node.operands[2], std::numbers::pi);
  return matches && slope.shape == node.shape ? std::optional(slope.operands) : std::nullopt;
}

}  // namespace

Graph recognize_activations(Graph graph) {
  return rewrite(std::move(graph), [](Graph& out, Node& node, NodeId /*old*/) {
    if (is_floating(node.dtype) && (node.is(Fn::multiply) || node.is(Fn::divide))) {
      const auto found = ActivationMatcher(out, node.dtype).activation(node);
      if (found && out[found->second].spec() == node.spec()) return out.add(found->first, {found->second}, node.label);
    }
    if (const auto point = spelled_atan2(out, node)) return out.add(Fn::atan2, *point, node.label);
    return out.append(std::move(node));
  });
}

}  // namespace rabbet::detail
