// Arithmetic, comparisons, logic and casts.
#include "rabbet/elementwise.h"
#include "formats/onnx/operators/codes.h"

namespace rabbet::detail::onnx {
namespace {

using Binary = Tensor (*)(Operand, Operand, const Tensor& out);

template <Binary function>
Outputs binary(Call& call) {
  return function(call.input(0), call.input(1), {});
}

template <Binary function>
Outputs variadic(Call& call) {
  const std::vector<Tensor> inputs = call.inputs();
  Tensor result = inputs.front();
  for (std::size_t i = 1; i < inputs.size(); ++i) result = function(result, inputs[i], {});
  return result;
}

Outputs trace_mean(Call& call) { return variadic<add>(call).tensors.front() / call.inputs().size(); }

Outputs trace_div(Call& call) {
  return is_floating(call.input(0).dtype()) ? binary<divide>(call) : binary<trunc_divide>(call);
}

Outputs trace_mod(Call& call) { return call.flag("fmod") ? binary<fmod>(call) : binary<remainder>(call); }

/// The result has the base's type, whatever the exponent's.
Outputs trace_pow(Call& call) {
  const Tensor& base = call.input(0);
  const Tensor& exponent = call.input(1);
  // Promotion would take an i64 exponent through f64, and a u64 one away from exact integers.
  const bool same_arithmetic =
      !is_floating(exponent.dtype()) && (is_floating(base.dtype()) || exponent.dtype() == DType::u64);
  // f16 would round an odd exponent to an even one.
  const DType arithmetic = is_floating(base.dtype()) ? promote(base.dtype(), DType::f32) : base.dtype();
  return cast(pow(base, same_arithmetic ? cast(exponent, arithmetic) : exponent), base.dtype());
}

Outputs trace_bit_shift(Call& call) {
  call.require<std::string_view>("direction");
  return call.choice("direction", {"LEFT", "RIGHT"}) == "LEFT" ? binary<left_shift>(call) : binary<right_shift>(call);
}

Outputs trace_is_inf(Call& call) {
  const Tensor& x = call.input(0);
  const bool negative = call.flag("detect_negative", true);
  const bool positive = call.flag("detect_positive", true);
  if (negative != positive) return equal(x, positive ? infinity : -infinity);
  return positive ? isinf(x) : logical_and(isinf(x), false);
}

Outputs trace_where(Call& call) { return where(call.input(0), call.input(1), call.input(2)); }

Outputs clip_by_attributes(Call& call) {
  constexpr float largest = std::numeric_limits<float>::max();
  return clip(call.input(0), call.real("min", -largest), call.real("max", largest));
}

Outputs clip_by_inputs(Call& call) {
  const Tensor& x = call.input(0);
  const Tensor low = call.optional_input(1);
  const Tensor high = call.optional_input(2);
  if (low.defined() && high.defined()) return clip(x, low, high);
  if (low.defined()) return maximum(x, low);
  return high.defined() ? minimum(x, high) : x;
}

Outputs cast_input(Call& call, ElementType type) {
  call.ignore("round_mode");  // it applies only to float8e8m0
  return converted(call.input(0), type, call.flag("saturate", true));
}

Outputs trace_cast(Call& call) { return cast_input(call, element_type(call.require<std::int64_t>("to"))); }
Outputs trace_cast_like(Call& call) { return cast_input(call, type_of(call, 1)); }

/// Between integers of one width a cast wraps, which keeps the bits.
Outputs trace_bit_cast(Call& call) {
  const DType from = call.input(0).dtype();
  const DType to = dtype_from_onnx(call.require<std::int64_t>("to"));
  if (from != to && (size_of(from) != size_of(to) || is_floating(from) || !is_integer(to)))
    fail("reading the bits of {} as {} is not supported", to_string(from), to_string(to));
  return cast(call.input(0), to);
}

/// ONNX's Erf keeps an integer type, where Rabbet's gives a float.
Outputs trace_erf(Call& call) { return cast(erf(call.input(0)), call.input(0).dtype()); }

constexpr Operator elementwise_table[] = {
    {"Abs", 7, unary<abs>},
    {"Acos", 7, unary<acos>},
    {"Acosh", 9, unary<acosh>},
    {"Add", 7, binary<add>},
    {"And", 7, binary<logical_and>},
    {"Asin", 7, unary<asin>},
    {"Asinh", 9, unary<asinh>},
    {"Atan", 7, unary<atan>},
    {"Atanh", 9, unary<atanh>},
    {"BitCast", 26, trace_bit_cast},
    {"BitShift", 11, trace_bit_shift},
    {"BitwiseAnd", 18, binary<bitwise_and>},
    {"BitwiseNot", 18, unary<bitwise_not>},
    {"BitwiseOr", 18, binary<bitwise_or>},
    {"BitwiseXor", 18, binary<bitwise_xor>},
    {"Cast", 7, trace_cast},
    {"CastLike", 15, trace_cast_like},
    {"Ceil", 7, unary<ceil>},
    {"Clip", 7, clip_by_attributes},
    {"Clip", 11, clip_by_inputs},
    {"Cos", 7, unary<cos>},
    {"Cosh", 9, unary<cosh>},
    {"Div", 7, trace_div},
    {"Equal", 7, binary<equal>},
    {"Erf", 9, trace_erf},
    {"Exp", 7, unary<exp>},
    {"Expm1", 29, unary<expm1>},
    {"Floor", 7, unary<floor>},
    {"Greater", 7, binary<greater>},
    {"GreaterOrEqual", 12, binary<greater_equal>},
    {"IsInf", 10, trace_is_inf},
    {"IsNaN", 9, unary<isnan>},
    {"Less", 7, binary<less>},
    {"LessOrEqual", 12, binary<less_equal>},
    {"Log", 7, unary<log>},
    {"Log1p", 29, unary<log1p>},
    {"Max", 7, variadic<maximum>},
    {"Mean", 7, trace_mean},
    {"Min", 7, variadic<minimum>},
    {"Mod", 10, trace_mod},
    {"Mul", 7, binary<multiply>},
    {"Neg", 7, unary<negative>},
    {"Not", 7, unary<logical_not>},
    {"Or", 7, binary<logical_or>},
    {"Pow", 7, trace_pow},
    {"Reciprocal", 7, unary<reciprocal>},
    {"Round", 11, unary<round>},
    {"Sign", 9, unary<sign>},
    {"Sin", 7, unary<sin>},
    {"Sinh", 9, unary<sinh>},
    {"Sqrt", 7, unary<sqrt>},
    {"Sub", 7, binary<subtract>},
    {"Sum", 7, variadic<add>},
    {"Tan", 7, unary<tan>},
    {"Tanh", 7, unary<tanh>},
    {"Where", 9, trace_where},
    {"Xor", 7, binary<logical_xor>},
};

}  // namespace

Operators elementwise_operators() { return elementwise_table; }

}  // namespace rabbet::detail::onnx
