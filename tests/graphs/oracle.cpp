#include "graphs/oracle.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "graph/evaluator.h"

namespace rabbet::test::graphs {
namespace {

using Values = std::vector<Value>;

bool is_reduction(const Node& node, std::initializer_list<Reduction> kinds) {
  return node.is<Reduce>() && std::ranges::count(kinds, node.as<Reduce>().kind) > 0;
}

bool is_scatter(const Node& node, std::initializer_list<ScatterMode> modes) {
  return node.is<Scatter>() && std::ranges::count(modes, node.as<Scatter>().mode) > 0;
}

bool is_index(const Node& node, size_t operand) { return operand == 1 && (node.is<Gather>() || node.is<Scatter>()); }

// An element's midpoint, and the magnitudes of that and of its far end. One that may or may not be finite counts as 0.
double middle(const Range& x) {
  return x.is_finite() ? x.low / 2 + x.high / 2 : x.is_exact() ? x.has_numbers() ? x.low : nan : 0;
}
double least(const Range& x) { return x.is_finite() ? std::abs(middle(x)) : 0; }
double most(const Range& x) { return x.is_finite() ? x.magnitude() : 0; }

/// Stands for an element in a run that gives NaN wherever it is open whether the result is finite.
double doubt(const Range& x) {
  if (!x.is_finite()) return !x.is_exact() ? nan : x.has_numbers() ? infinity : 1;
  return x.low <= 0 && x.high >= 0 && !x.is_exact() ? 0 : 1;
}

class Oracle {
 public:
  explicit Oracle(const Sample& sample) : sample_(sample), graph_(sample.graph) {}

  std::vector<Ranges> run() {
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      stored_.push_back(storage_of(node));
      Ranges result = node.role() == Role::source || node.is<Iota>() ? given(id) : computed(node);
      if (stored_[id] != node.dtype) {
        for (Range& element : result) lower(element, Format(stored_[id]));
      }
      ranges_.push_back(std::move(result));
    }
    return std::move(ranges_);
  }

 private:
  /// Under f16 and bf16, any f32 value from a product on may be stored narrow.
  DType storage_of(const Node& node) const {
    if (node.dtype != DType::f32 || sample_.precision < Precision::f16) return node.dtype;
    const bool is_lowered = node.role() == Role::contraction || std::ranges::any_of(node.operands, [&](NodeId id) {
                              return stored_[id] != graph_[id].dtype;
                            });
    return !is_lowered ? DType::f32 : sample_.precision == Precision::f16 ? DType::f16 : DType::bf16;
  }

  /// A finite bias that is too large for the narrow type saturates.
  static void lower(Range& element, const Format& format) {
    if (element.low > format.largest / 2 && element.high > format.largest && element.low < infinity)
      element.low = format.largest / 2;
    if (element.high < -format.largest / 2 && element.low < -format.largest && element.high > -infinity)
      element.high = -format.largest / 2;
  }

  Ranges given(NodeId id) const {
    const Node& node = graph_[id];
    const auto argument = std::ranges::find(graph_.inputs, id) - graph_.inputs.begin();
    const Values values = node.is<Input>()      ? elements_of(sample_.arguments[argument])
                          : node.is<Constant>() ? elements_of(constant_of(node))
                                                : evaluate(node, {}, {});
    Ranges result;
    for (const Value value : values) result.push_back(Range::exactly(value, node.dtype));
    return result;
  }

  /// One node on these operands. With `as`, it and all its operands but indices have that type.
  Values evaluate(Node node, std::optional<DType> as, const std::vector<Values>& operands) const {
    Group group;
    for (size_t i = 0; i < operands.size(); ++i) {
      const Node& source = graph_.operand(node, i);
      const DType dtype = is_index(node, i) ? source.dtype : as.value_or(source.dtype);
      node.operands[i] = group.graph.append({Input{}, {}, dtype, source.shape, row_major_strides(source.shape)});
    }
    node.dtype = as.value_or(node.dtype);
    std::visit(
        [&](auto& op) {
          if constexpr (requires { op.operand_type; }) op.operand_type = as.value_or(op.operand_type);
        },
        node.op);
    group.graph.outputs = {group.graph.append(node)};
    std::vector<const Value*> data;
    data.reserve(operands.size());
    for (const Values& operand : operands) data.push_back(operand.data());
    Evaluator evaluator(group, [first = data.data()](size_t input, int64_t offset) { return first[input][offset]; });
    Values result(node.size());
    Evaluator::Index index{};
    for (Value& value : result) {
      value = evaluator.at(group.graph.outputs[0], index);
      next_index(index, node.shape);
    }
    return result;
  }

  /// The node on something that is made from each element of its operands. Indices stay as they are.
  template <class Make>
  Values evaluate_on(const Node& node, std::optional<DType> as, const Make& make) const {
    std::vector<Values> operands(node.operands.size());
    for (size_t i = 0; i < operands.size(); ++i) {
      for (const Range& x : ranges_[node.operands[i]]) operands[i].push_back(is_index(node, i) ? x.value : make(x, i));
    }
    return evaluate(node, as, operands);
  }

  Values in_f64(const Node& node, const std::function<double(const Range&)>& make) const {
    return evaluate_on(node, DType::f64, [&](Range x, size_t i) {
      // A product may round its operands.
      if (node.role() == Role::contraction) loosen_factor(x, node);
      if (stored_.back() != stored_[node.operands[i]]) round_or_not(x, Format(stored_.back()));
      return Value{.real = make(x)};
    });
  }

  void loosen_factor(Range& x, const Node& product) const {
    Format format(stored_.back());
    if (product.dtype == DType::f32 && sample_.precision == Precision::tf32) format.unit = 0x1p-10;
    if (x.magnitude() > 0) widen(x, 0, format);
  }

  Ranges computed(const Node& node) const {
    if (node.size() == 0) return {};
    Ranges result(node.size());
    if (node.is<Reduce>() && graph_.operand(node, 0).size() == 0) {
      const int start = is_reduction(node, {Reduction::prod, Reduction::all}) ? 1 : 0;
      std::ranges::fill(result, Range::exactly(to_value(start, node.dtype), node.dtype));
      return result;
    }
    const Values values = evaluate_on(node, {}, [](const Range& x, size_t) { return x.value; });
    for (size_t i = 0; i < values.size(); ++i) result[i].value = values[i];

    const auto is_exact = [&](size_t i) { return std::ranges::all_of(ranges_[node.operands[i]], &Range::is_exact); };
    const bool moves = node.role() == Role::view || node.is<Gather>() || node.is<Concat>() || node.is<Pad>() ||
                       is_scatter(node, {ScatterMode::replace});
    if (is_index(node, 1) && !is_exact(1)) {
      for (Range& element : result) element.open(node.dtype);
    } else if (moves) {
      bound_moved(node, result);
    } else if (node.is<Elementwise>()) {
      bound_mapped(node, result);
    } else if (!is_floating(node.dtype)) {
      bound_whole(node, result);
    } else if (is_reduction(node, {Reduction::min, Reduction::max}) ||
               is_scatter(node, {ScatterMode::minimum, ScatterMode::maximum}) ||
               (node.is<Pool>() && node.as<Pool>().kind == Pooling::max)) {
      bound_extreme(node, result);
    } else {
      bound_accumulated(node, result);
    }
    return result;
  }

  /// Moves the numbers of the operands' elements, to see where each result comes from.
  void bound_moved(const Node& node, Ranges& result) const {
    std::vector<const Range*> sources;
    const Values origins = evaluate_on(node, DType::i64, [&](const Range& x, size_t) {
      sources.push_back(&x);
      return Value{.whole = std::ssize(sources) - 1};
    });
    for (size_t i = 0; i < result.size(); ++i) {
      result[i] = *sources[origins[i].whole];
      if (is_floating(node.dtype) && node.role() != Role::view) round_or_not(result[i], Format(stored_.back()));
    }
  }

  void bound_mapped(const Node& node, Ranges& result) const {
    std::vector<Strides> strides;
    for (const NodeId id : node.operands)
      strides.push_back(broadcast_strides(graph_[id].shape, row_major_strides(graph_[id].shape), node.shape.size()));
    std::vector<const Range*> operands(strides.size());
    Evaluator::Index index{};
    for (Range& element : result) {
      for (size_t i = 0; i < operands.size(); ++i)
        operands[i] = &ranges_[node.operands[i]][Evaluator::offset_of(index, strides[i])];
      bound_elementwise(graph_, node, operands, stored_.back(), element);
      next_index(index, node.shape);
    }
  }

  /// Integers are exact, unless a float's last digits decide them.
  void bound_whole(const Node& node, Ranges& result) const {
    const bool ranks = node.is<ArgSort>() || is_reduction(node, {Reduction::argmin, Reduction::argmax});
    const auto is_clear = [&](const Range& x) {
      return x.is_exact() || (is_reduction(node, {Reduction::any, Reduction::all}) && x.low * x.high > 0);
    };
    const auto are_clear = [&](NodeId id) { return std::ranges::all_of(ranges_[id], is_clear); };
    const bool is_known = std::ranges::all_of(node.operands, are_clear) || (ranks && has_clear_order(node));
    for (Range& element : result) {
      element = Range::exactly(element.value, node.dtype);
      if (!is_known) element.open(node.dtype);
    }
  }

  bool has_clear_order(const Node& node) const {
    const Shape& shape = graph_.operand(node, 0).shape;
    Strides strides = row_major_strides(shape);
    for (const int64_t axis : node.is<Reduce>() ? node.as<Reduce>().axes : Axes{node.as<ArgSort>().axis})
      strides[axis] = 0;
    std::map<int64_t, std::vector<std::pair<double, double>>> lanes;
    Evaluator::Index index{};
    for (const Range& x : ranges_[node.operands[0]]) {
      if (x.may_be_nan && x.has_numbers()) return false;
      if (x.has_numbers()) lanes[Evaluator::offset_of(index, strides)].emplace_back(x.low, x.high);
      next_index(index, shape);
    }
    const auto overlap = [](const auto& a, const auto& b) { return a.second >= b.first && a.first != b.second; };
    return std::ranges::all_of(lanes, [&](auto& lane) {
      std::ranges::sort(lane.second);
      return std::ranges::adjacent_find(lane.second, overlap) == lane.second.end();
    });
  }

  void bound_extreme(const Node& node, Ranges& result) const {
    const Values low = in_f64(node, [](const Range& x) { return x.has_numbers() ? x.low : nan; });
    const Values high = in_f64(node, [](const Range& x) { return x.has_numbers() ? x.high : nan; });
    const Values nans = in_f64(node, [](const Range& x) { return x.may_be_nan ? nan : 0; });
    for (size_t i = 0; i < result.size(); ++i) {
      result[i].include(low[i].real);
      result[i].include(high[i].real);
      result[i].may_be_nan = std::isnan(nans[i].real);
    }
  }

  /// The number of terms that go into one result.
  int64_t terms_of(const Node& node) const {
    const Node& first = graph_.operand(node, 0);
    if (node.is<MatMul>()) return first.shape.back();
    if (node.is<Conv>()) return graph_.operand(node, 1).size() / node.shape[1];
    if (node.is<Pool>()) return element_count(node.as<Pool>().size);
    if (node.is<Scan>()) return node.shape[node.as<Scan>().axis];
    if (node.is<Scatter>()) return graph_.operand(node, 1).shape[node.as<Scatter>().axis] + 1;
    return first.size() / node.size();
  }

  /// Sums and products. In any order, n terms are off by at most n roundings of the result for their magnitudes.
  void bound_accumulated(const Node& node, Ranges& result) const {
    const Format computed(compute_type(node.dtype));
    const bool multiplies = is_reduction(node, {Reduction::prod}) || is_scatter(node, {ScatterMode::multiply});
    const double rounding = static_cast<double>(terms_of(node) + 2) * computed.unit;
    const Values centre = in_f64(node, middle);
    const Values inner = in_f64(node, least);
    const Values outer = in_f64(node, most);
    const Values peak = multiplies ? in_f64(node, [](const Range& x) { return std::max(most(x), 1.0); }) : outer;
    const auto is_finite = [&](NodeId id) {
      return std::ranges::all_of(ranges_[id], [&](const Range& x) { return x.is_finite() && x.magnitude() < 6e4; });
    };
    const Values doubts = std::ranges::all_of(node.operands, is_finite) ? inner : in_f64(node, doubt);
    for (size_t i = 0; i < result.size(); ++i) {
      const bool may_meet_zero = multiplies && !std::isfinite(centre[i].real);  // after an underflow
      if (std::isnan(doubts[i].real) || !(peak[i].real < computed.largest / 2) || may_meet_zero) {
        result[i].open(node.dtype);
        continue;
      }
      result[i].include(centre[i].real);
      const double underflow = computed.tiny * (multiplies ? peak[i].real : static_cast<double>(terms_of(node)));
      widen(result[i], outer[i].real - inner[i].real + rounding * outer[i].real + underflow, Format(stored_.back()));
    }
  }

  const Sample& sample_;
  const Graph& graph_;
  std::vector<DType> stored_;  ///< The narrowest type that each node so far may be stored in, the current one last.
  std::vector<Ranges> ranges_;
};

}  // namespace

std::vector<Ranges> expected_values(const Sample& sample) { return Oracle(sample).run(); }

std::vector<Value> elements_of(const Tensor& tensor) {
  const Tensor host = tensor.to(Device::cpu());
  const auto* first = static_cast<const std::byte*>(host.data());
  const auto bytes = static_cast<int64_t>(size_of(host.dtype()));
  Values values(host.size());
  Evaluator::Index index{};
  for (Value& value : values) {
    value = load_value(host.dtype(), first + Evaluator::offset_of(index, host.strides()) * bytes);
    next_index(index, host.shape());
  }
  return values;
}

}  // namespace rabbet::test::graphs
