#include "graphs/range.h"

#include <algorithm>
#include <array>

#include "graph/evaluator.h"

namespace rabbet::test::graphs {
namespace {

bool is_among(Fn fn, std::initializer_list<Fn> list) { return std::ranges::find(list, fn) != list.end(); }

/// The places in an operand's range where a function may take its extremes, jump or stop being defined.
struct Probes {
  std::array<Value, 16> values;
  size_t count = 0;

  Probes() = default;
  Probes(const Range& range, DType from, DType to, Fn fn, const Range& other) {
    if (!is_floating(from) && range.is_exact()) {
      values[count++] = convert_value(range.value, from, to);
      return;
    }
    const auto add = [&](double number) { values.at(count++) = convert_value({.real = number}, DType::f64, to); };
    const auto add_inside = [&](double number) {
      if (range.low < number && number < range.high) add(number);
    };
    if (range.may_be_nan) add(nan);
    if (!range.has_numbers()) return;
    add(range.low);
    if (range.high != range.low) add(range.high);
    if (is_floating(to) && range.low <= 0 && range.high >= 0) {  // the sign of a zero is not promised
      add(0.0);
      add(-0.0);
    }
    add_inside(-1);
    add_inside(1);
    if (to == DType::boolean) add_inside(0);
    if (fn == Fn::gelu || fn == Fn::gelu_tanh) add_inside(fn == Fn::gelu ? -0.7517915246935645 : -0.7524614220710163);
    if (fn == Fn::silu) add_inside(-1.2784645427610738);
    if (fn == Fn::hard_swish) add_inside(-1.5);
    // These near 0 on the way to minus infinity, and are NaN there.
    if (is_among(fn, {Fn::gelu, Fn::gelu_tanh, Fn::silu, Fn::hard_swish})) add_inside(-1e3);
    if (fn == Fn::equal || fn == Fn::not_equal) add_inside(other.low);
  }
};

/// Whether probes would miss what the function does between them.
bool is_erratic(Fn fn, DType type, std::span<const Range* const> in) {
  const Range& a = *in[0];
  const Range& b = *in.back();
  if (std::ranges::all_of(in, &Range::is_exact) || type == DType::boolean) return false;
  if (!is_floating(type)) return fn != Fn::where || !in[1]->is_exact() || !b.is_exact();
  if (fn == Fn::tan) return !(a.high - a.low < 3 && std::tan(a.low) <= std::tan(a.high));
  if (fn == Fn::pow) return a.low < 0 && !b.is_exact();
  if (fn != Fn::remainder && fn != Fn::fmod) return false;
  const auto [least, most] = std::minmax({a.low / b.low, a.low / b.high, a.high / b.low, a.high / b.high});
  return !a.is_finite() || !b.is_finite() || b.low * b.high <= 0 ||
         std::floor(least - 1e-9 * std::abs(least)) != std::floor(most + 1e-9 * std::abs(most));
}

double finite_magnitude(const Range& range) { return std::isfinite(range.magnitude()) ? range.magnitude() : 0; }

/// The absolute error of a function, beyond the rounding of its result.
double error_of(Fn fn, std::span<const Range* const> in, const Format& computed, const Format& stored) {
  const double a = finite_magnitude(*in[0]);
  const double last = finite_magnitude(*in.back());
  // Terms may be regrouped, and a bias may be rounded before it is added.
  if (fn == Fn::add || fn == Fn::subtract) return stored.unit * a + stored.unit * last;
  if (fn == Fn::sin || fn == Fn::cos) return in[0]->has_numbers() && !in[0]->is_exact() ? in[0]->high - in[0]->low : 0;
  // These add to 1, or to a half.
  if (is_among(fn, {Fn::gelu, Fn::gelu_tanh, Fn::silu, Fn::hard_swish})) return 8 * computed.unit * a;
  if (fn == Fn::hard_sigmoid) return 4 * computed.unit;
  return 0;
}

}  // namespace

Range Range::exactly(Value value, DType dtype) {
  Range range{value};
  range.include(to_double(value, dtype));
  return range;
}

void Range::open(DType dtype) {
  low = to_double(lowest_value(dtype), dtype);
  high = to_double(highest_value(dtype), dtype);
  may_be_nan = is_floating(dtype);
}

void Range::include(double number) {
  may_be_nan = may_be_nan || std::isnan(number);
  if (number < low) low = number;
  if (number > high) high = number;
}

bool Range::allows(Value result, DType dtype) const {
  if (!is_floating(dtype) && is_exact()) return result.whole == value.whole;
  const double number = to_double(result, dtype);
  return std::isnan(number) ? may_be_nan : low <= number && number <= high;
}

// The bounds are themselves worked out in f64, which is why its unit is doubled. GPUs may flush f32's subnormals.
Format::Format(DType type) : dtype(type), unit(0x1p-52), tiny(0x1p-1022), largest(std::numeric_limits<double>::max()) {
  if (dtype == DType::f32) std::tie(unit, tiny, largest) = std::tuple(0x1p-24, 0x1p-126, 0x1.fffffep127);
  if (dtype == DType::bf16) std::tie(unit, tiny, largest) = std::tuple(0x1p-8, 0x1p-126, 0x1.fep127);
  if (dtype == DType::f16) std::tie(unit, tiny, largest) = std::tuple(0x1p-11, 0x1p-25, 65504.0);
}

void widen(Range& range, double error, const Format& stored) {
  if (!range.has_numbers()) return;
  if (std::isfinite(range.low)) range.low -= error + stored.unit * std::abs(range.low) + stored.tiny;
  if (std::isfinite(range.high)) range.high += error + stored.unit * std::abs(range.high) + stored.tiny;
  if (range.low < -stored.largest) range.low = -infinity;
  if (range.high > stored.largest) range.high = infinity;
}

void round_or_not(Range& range, const Format& stored) {
  if (!range.has_numbers()) return;
  for (const double end : {range.low, range.high})
    range.include(convert_value({.real = end}, DType::f64, stored.dtype).real);
}

void bound_elementwise(const Graph& graph, const Node& node, std::span<const Range* const> operands, DType stored,
                       Range& result) {
  const Fn fn = node.as<Elementwise>().fn;
  const DType type = compute_type(node.as<Elementwise>().operand_type);
  if (is_erratic(fn, type, operands) && fn != Fn::cast) return result.open(node.dtype);

  std::array<Probes, 3> probes;
  for (size_t i = 0; i < 3; ++i) {
    const size_t other = operands.size() - 1 - i;
    if (i < operands.size()) probes[i] = {*operands[i], graph.operand(node, i).dtype, type, fn, *operands[other]};
    probes[i].count = std::max<size_t>(probes[i].count, 1);
  }
  bool agree = true;
  for (size_t a = 0; a < probes[0].count; ++a) {
    for (size_t b = 0; b < probes[1].count; ++b) {
      for (size_t c = 0; c < probes[2].count; ++c) {
        const Value value = apply_fn(fn, type, probes[0].values[a], probes[1].values[b], probes[2].values[c]);
        result.include(to_double(value, node.dtype));
        if (fn == Fn::trunc_divide && type == DType::f32)  // its quotient is rounded before the step
          result.include(std::trunc(static_cast<float>(probes[0].values[a].real / probes[1].values[b].real)));
        if (fn == Fn::quantize)
          result.include(std::rint(static_cast<float>(probes[0].values[a].real / probes[1].values[b].real)) +
                         probes[2].values[c].real);
        agree = agree && value.whole == result.value.whole;
      }
    }
  }
  if (!is_floating(node.dtype)) {
    const bool wraps = fn == Fn::cast && is_integer(graph.operand(node, 0).dtype) && !operands[0]->is_exact();
    if (!agree || wraps) result.open(node.dtype);
    return;
  }

  const Format format(stored);
  const Format computed(type);
  if (is_among(fn, {Fn::copy, Fn::cast, Fn::where, Fn::minimum, Fn::maximum, Fn::clip, Fn::negative, Fn::abs, Fn::sign,
                    Fn::relu, Fn::floor, Fn::ceil, Fn::trunc, Fn::round, Fn::quantize}))
    return round_or_not(result, format);
  if (!result.has_numbers()) return;
  const bool is_arithmetic = is_among(fn, {Fn::add, Fn::subtract, Fn::multiply, Fn::divide, Fn::square, Fn::fma});
  const double roundings = is_arithmetic ? 2 : 16;
  const bool was_positive = result.low >= 0 && fn != Fn::add && fn != Fn::subtract && fn != Fn::sin && fn != Fn::cos;
  const double error = error_of(fn, operands, computed, format);
  result.low *= 1 - std::copysign(roundings * computed.unit, result.low);
  result.high *= 1 + std::copysign(roundings * computed.unit, result.high);
  widen(result, error, format);
  if (was_positive && error == 0) result.low = std::max(result.low, 0.0);
}

}  // namespace rabbet::test::graphs
