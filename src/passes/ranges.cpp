#include "passes/ranges.h"

#include <cmath>
#include <span>

#include "passes/magnitude.h"

namespace rabbet::detail {
namespace {

constexpr Bounds unit{-1, 1};
/// Interval arithmetic pairs the largest gain of a batch norm with its smallest variance. Above this, the constant is
/// worked out, if that takes few operations.
constexpr double doubtful_magnitude = 256;
constexpr int most_operations = 64;

bool is_product(const Node& node) {
  return node.role() == Role::contraction || node.is<Attention>() || node.is<Recurrence>();
}

/// Those whose values reach the result, unlike indices and conditions.
std::vector<NodeId> data_operands(const Node& node) {
  const std::vector<NodeId>& all = node.operands;
  if (node.is<Gather>()) return {all[0]};
  if (node.is<Scatter>()) return {all[0], all[2]};
  if (node.is<Append>()) return {all[0], all[1]};
  if (node.is<Attention>() || node.is<Recurrence>()) return {all[0], all[1], all[2]};
  return node.is(Fn::where) ? std::vector{all[1], all[2]} : all;
}

Bounds spanning(std::initializer_list<double> values) {
  constexpr double far = 1e60;  // keeps products of two finite
  Bounds bounds;
  for (const double value : values) {
    if (!std::isnan(value)) bounds.include({std::clamp(value, -far, far), std::clamp(value, -far, far)});
  }
  return bounds;
}

Bounds around_zero(double magnitude) { return spanning({-magnitude, magnitude}); }

Bounds times(const Bounds& a, const Bounds& b) {
  return spanning({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
}

/// Dividing by a statistic, or by what may be zero, normalises: the quotient is taken not to grow.
Bounds power(const Bounds& base, double exponent, bool is_statistic) {
  if (!is_statistic && base.low > 0) return spanning({std::pow(base.low, exponent), std::pow(base.high, exponent)});
  if (!is_statistic && base.high < 0 && exponent < 0) return around_zero(std::pow(-base.high, exponent));
  return around_zero(std::pow(exponent < 0 ? std::max(base.magnitude(), 1.0) : base.magnitude(), exponent));
}

Bounds exponential(const Bounds& x) { return spanning({std::exp(x.low), std::exp(x.high)}); }

class Analysis {
 public:
  Analysis(const Graph& graph, DType storage)
      : graph_(graph),
        largest_(storage == DType::f16 ? 65504 : 0x1.fep127),
        constant_(graph.constant_nodes()),
        vouched_for_(vouched_for()),
        known_(constant_),
        is_statistic_(graph.nodes.size()),
        bounds_(graph.nodes.size(), unit),
        sources_(graph.nodes.size()),
        operations_(graph.nodes.size()) {}

  std::vector<Range> run() {
    const std::vector<bool> needed = reaching_f32();
    std::vector<Range> ranges(graph_.nodes.size());
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!needed[id]) continue;
      visit(id);
      ranges[id] = exceeds(id) ? Range::exceeds : sources_[id];
    }
    return ranges;
  }

 private:
  bool exceeds(NodeId id) const { return bounds_[id].magnitude() > largest_; }

  /// What a product reads with no other product before it.
  std::vector<bool> vouched_for() const {
    std::vector<bool> after_product(graph_.nodes.size());
    for (NodeId id = 0; id < graph_.size(); ++id) {
      after_product[id] = is_product(graph_[id]) || std::ranges::any_of(graph_[id].operands, [&](NodeId operand) {
                            return static_cast<bool>(after_product[operand]);
                          });
    }
    std::vector<bool> vouched(graph_.nodes.size());
    for (NodeId id = graph_.size(); id-- > 0;) {
      if (!is_product(graph_[id]) && (!vouched[id] || after_product[id])) continue;
      for (const NodeId operand : data_operands(graph_[id])) vouched[operand] = true;
    }
    return vouched;
  }

  /// This spares reading the weights of a model that is 16-bit already.
  std::vector<bool> reaching_f32() const {
    std::vector<bool> needed(graph_.nodes.size());
    for (NodeId id = graph_.size(); id-- > 0;) {
      const Node& node = graph_[id];
      if (node.dtype == DType::f32) needed[id] = true;
      if (!needed[id] || (is_product(node) && is_16bit_float(node.dtype))) continue;
      for (const NodeId operand : data_operands(node)) needed[operand] = true;
    }
    return needed;
  }

  void visit(NodeId id) {
    const Node& node = graph_[id];
    if (constant_[id] && node.role() != Role::source) {
      for (const NodeId operand : node.operands) operations_[id] += operations_[operand];
      operations_[id] = std::min(operations_[id] + 1, most_operations);
    }
    const auto is_known = [&](NodeId operand) -> bool { return known_[operand]; };
    const auto is_summary = [&](NodeId operand) { return known_[operand] || is_statistic_[operand]; };
    if (node.is<Input>()) known_[id] = !node.as<Input>().bounds.empty();
    if (!node.operands.empty() && !node.is<Custom>()) known_[id] = std::ranges::all_of(node.operands, is_known);
    is_statistic_[id] =
        !known_[id] && (node.is<Reduce>() || node.is<Pool>() || node.is<Scan>() ||
                        (!node.operands.empty() && std::ranges::all_of(data_operands(node), is_summary)));
    const auto is_counted = [&](NodeId operand) { return sources_[operand] == Range::unbounded; };
    if (node.role() == Role::contraction && std::ranges::any_of(node.operands, is_counted))
      sources_[id] = Range::unknown;
    const std::optional<Bounds> found = propagate(node, id);
    if (!found) return;
    bounds_[id] = *found;
    if (!known_[id]) sources_[id] = source_of(node, id);
    const bool is_derived = operations_[id] > 0 && node.role() != Role::view;
    if (is_derived && operations_[id] < most_operations && found->magnitude() > doubtful_magnitude)
      bounds_[id] = bounds_of(graph_, id).value_or(*found);
    if (bounds_[id].low > bounds_[id].high) bounds_[id] = {0, 0};  // any type holds an infinity
  }

  Range source_of(const Node& node, NodeId id) const {
    if (node.is<Input>()) {
      if (!is_floating(node.dtype)) return size_of(node.dtype) > 1 ? Range::unbounded : Range::fits;
      return vouched_for_[id] ? Range::fits : Range::unknown;
    }
    if (node.is<ArgSort>() || (node.is<Reduce>() && node.as<Reduce>().finds_position())) return Range::unbounded;
    // An activation that fits may have an exponential that does not.
    const bool grows = node.is(Fn::exp) || node.is(Fn::expm1) || node.is(Fn::sinh) || node.is(Fn::cosh);
    if (grows && bounds_[id].magnitude() > 1) return Range::unbounded;
    std::optional<Range> common;
    for (const NodeId operand : data_operands(node)) {
      if (!known_[operand])
        common = common.value_or(sources_[operand]) == sources_[operand] ? sources_[operand] : Range::unknown;
    }
    return common.value_or(Range::fits);
  }

  /// Nothing where the result is small whatever the operands are.
  std::optional<Bounds> propagate(const Node& node, NodeId id) const {
    if (node.dtype == DType::boolean) return std::nullopt;
    if (const std::optional<Bounds> number = bounds_of_number(graph_, id))
      return std::isfinite(number->low) ? *number : Bounds{};
    if (size_of(node.dtype) == 1 && (node.is<Input>() || node.is<Constant>())) return around_zero(255);
    if (node.is<Input>()) return unit;
    if (node.is<Constant>()) return bounds_of(graph_, id);
    if (node.is<Iota>()) return Bounds{0, static_cast<double>(node.size())};
    if (node.is<Elementwise>()) return elementwise(node);
    if (node.is<Attention>() && exceeds(node.operands[2])) return around_zero(bounds_[node.operands[2]].magnitude());
    if (node.is<Attention>() || node.is<Softmax>() || node.is<Recurrence>() || node.is<Pick>() ||
        has_several_results(node.op))
      return std::nullopt;

    const Bounds& first = bounds_[node.operands[0]];
    if (node.role() == Role::contraction) {
      if (!exceeds(node.operands[0]) && !exceeds(node.operands[1])) return std::nullopt;
      return around_zero(first.magnitude() * bounds_[node.operands[1]].magnitude());
    }
    if (node.is<ArgSort>()) return Bounds{0, static_cast<double>(node.shape[node.as<ArgSort>().axis])};
    if (node.is<Scan>()) return times(first, {1, static_cast<double>(node.shape[node.as<Scan>().axis])});
    if (node.is<Fft>())
      return around_zero(first.magnitude() * static_cast<double>(graph_.operand(node, 0).shape.end()[-2]));
    if (!node.is<Reduce>()) return hull(data_operands(node));
    const int64_t terms = graph_.operand(node, 0).size() / std::max<int64_t>(node.size(), 1);
    const auto count = static_cast<double>(terms);
    if (node.as<Reduce>().finds_position()) return Bounds{0, count};
    if (node.as<Reduce>().kind == Reduction::prod) return around_zero(std::pow(first.magnitude(), count));
    return node.as<Reduce>().kind == Reduction::sum ? times(first, {count, count}) : first;
  }

  bool is_maximum_of(NodeId maximum, NodeId values) const {
    const Node& node = graph_[graph_.root_of(maximum)];
    return node.is<Reduce>() && node.as<Reduce>().kind == Reduction::max && node.operands[0] == values;
  }

  Bounds hull(std::span<const NodeId> values) const {
    Bounds bounds;
    for (const NodeId value : values) bounds.include(bounds_[value]);
    return bounds;
  }

  std::optional<Bounds> elementwise(const Node& node) const {
    const std::vector<NodeId>& operands = node.operands;
    const Bounds& a = bounds_[operands.front()];
    const Bounds& b = bounds_[operands[operands.size() > 1 ? 1 : 0]];
    const Bounds& c = bounds_[operands.back()];
    const auto plus = [](const Bounds& x, const Bounds& y) { return spanning({x.low + y.low, x.high + y.high}); };
    const auto raised = [&](size_t i, double exponent) {
      return power(bounds_[operands[i]], exponent, is_statistic_[operands[i]]);
    };
    // An infinite limit has no bounds of its own here, and limits nothing.
    const auto limit = [&](size_t i, double Bounds::* end) {
      return graph_.literal_value(operands[i]).value_or(bounds_[operands[i]].*end);
    };
    const auto at_least = [&](const Bounds& x, size_t i) {
      return spanning({std::max(x.low, limit(i, &Bounds::low)), std::max(x.high, limit(i, &Bounds::high))});
    };
    const auto at_most = [&](const Bounds& x, size_t i) {
      return spanning({std::min(x.low, limit(i, &Bounds::low)), std::min(x.high, limit(i, &Bounds::high))});
    };
    switch (node.as<Elementwise>().fn) {
      case Fn::add: return plus(a, b);
      case Fn::subtract:
        return is_maximum_of(operands[1], operands[0]) ? Bounds{a.low - a.high, 0} : plus(a, {-b.high, -b.low});
      case Fn::multiply: return times(a, b);
      case Fn::fma: return plus(times(a, b), c);
      case Fn::quantize: return around_zero(255);
      case Fn::dequantize: return times(plus(a, {-c.high, -c.low}), b);
      case Fn::extract_bits: return around_zero(std::exp2(c.high));
      case Fn::divide:
      case Fn::floor_divide:
      case Fn::trunc_divide: return times(a, raised(1, -1));
      case Fn::remainder:
      case Fn::fmod: return around_zero(b.magnitude());
      case Fn::pow:
        if (known_[operands[0]] && a.low > 0) return exponential(times(b, {std::log(a.low), std::log(a.high)}));
        return known_[operands[1]] ? std::optional(raised(0, b.high)) : std::nullopt;
      case Fn::exp: return exponential(a);
      case Fn::expm1: return plus(exponential(a), {-1, -1});
      case Fn::sinh:
      case Fn::cosh: return around_zero(std::exp(a.magnitude()));
      case Fn::square: return Bounds{0, raised(0, 2).high};
      case Fn::sqrt: return raised(0, 0.5);
      case Fn::rsqrt: return raised(0, -0.5);
      case Fn::reciprocal: return raised(0, -1);
      case Fn::maximum: return at_least(a, 1);
      case Fn::minimum: return at_most(a, 1);
      case Fn::clip: return at_most(at_least(a, 1), 2);
      case Fn::where: return hull(data_operands(node));
      case Fn::negative: return Bounds{-a.high, -a.low};
      case Fn::abs: return Bounds{0, a.magnitude()};
      case Fn::leaky_relu: return spanning({a.high, a.low * b.magnitude(), -a.low * std::min(b.low, 0.0)});
      case Fn::relu:
      case Fn::softplus: return Bounds{0, std::max(a.high, 1.0)};
      case Fn::elu:
      case Fn::silu:
      case Fn::gelu:
      case Fn::gelu_tanh:
      case Fn::hard_swish: return Bounds{-1, std::max(a.high, 1.0)};
      case Fn::copy:
      case Fn::cast:
      case Fn::floor:
      case Fn::ceil:
      case Fn::trunc:
      case Fn::round: return a;
      default: return std::nullopt;
    }
  }

  const Graph& graph_;
  double largest_;
  std::vector<bool> constant_;
  std::vector<bool> vouched_for_;
  std::vector<bool> known_;  ///< Constant, but for inputs that stand for numbers.
  std::vector<bool> is_statistic_;
  std::vector<Bounds> bounds_;
  std::vector<Range> sources_;
  std::vector<int> operations_;  ///< Behind a constant.
};

}  // namespace

// Training is in bf16, which has the range of f32, and its weights are arguments that nobody could vouch for.
Ranges::Ranges(const Graph& graph, DType storage)
    : of(graph.trains() ? std::vector<Range>(graph.nodes.size()) : Analysis(graph, storage).run()) {}

}  // namespace rabbet::detail
