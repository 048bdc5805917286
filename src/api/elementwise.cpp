#include "rabbet/elementwise.h"

#include <array>

#include "api/dispatch.h"
#include "api/numbers.h"

namespace rabbet {

using namespace detail;

namespace {

/// NumPy's rule: a number takes the tensors' type, unless it is of a higher kind.
DType operand_type(Fn fn, std::initializer_list<Operand> operands) {
  DType common = DType::boolean;
  bool has_number = false;
  for (const Operand& operand : operands) {
    const Tensor* tensor = Access::tensor_in(operand);
    if (tensor != nullptr) common = promote(common, impl_of(*tensor).dtype);
    has_number |= tensor == nullptr;
  }
  if (!has_number) return operand_type_for(fn, common);
  for (const Operand& operand : operands) {
    const DType own = Access::scalar_in(operand).dtype();
    if (Access::tensor_in(operand) == nullptr && kind_of(own) > kind_of(common)) common = own;
  }
  DType type = operand_type_for(fn, common);
  for (const Operand& operand : operands) {
    const Scalar number = Access::scalar_in(operand);
    if (Access::tensor_in(operand) != nullptr || !is_integer(type) || holds(type, number)) continue;
    if (info_of(fn).result != ResultKind::boolean)
      fail(info_of(fn).name, ": ", number.as<double>(), " is out of range for ", type);
    type = promote(type, number.dtype());
  }
  return type;
}

Tensor map_as(const Elementwise& op, std::initializer_list<Operand> operands, const Tensor& out = {}) {
  // Rounding 0.1 to f16 would only lose accuracy, except where it is compared with an f16.
  const DType number_type =
      info_of(op.fn).result == ResultKind::smooth ? compute_type(op.operand_type) : op.operand_type;
  std::array<Tensor, 3> tensors;  // neither a trace nor a plan keeps an operand of an elementwise operation
  size_t count = 0;
  for (const Operand& operand : operands) {
    const Tensor* tensor = Access::tensor_in(operand);
    tensors.at(count++) =
        tensor != nullptr ? Access::borrowed(*tensor) : number_tensor(Access::scalar_in(operand), number_type);
  }
  if (!out.defined()) return dispatch(op, Operands(tensors.data(), count));
  dispatch_into(out, op, {tensors.data(), count});
  return out;
}

Tensor map(Fn fn, std::initializer_list<Operand> operands, const Tensor& out) {
  return map_as({fn, operand_type(fn, operands)}, operands, out);
}

Tensor compare(Fn fn, Operand a, Operand b, const Tensor& out) {
  const auto is_whole = [](const Operand& operand) {
    const Tensor* tensor = Access::tensor_in(operand);
    return is_integer(tensor != nullptr ? tensor->dtype() : Access::scalar_in(operand).dtype());
  };
  const Elementwise op{fn, operand_type(fn, {a, b})};
  if (op.operand_type != DType::f64 || !is_whole(a) || !is_whole(b)) return map_as(op, {a, b}, out);
  // No integer type holds both a u64 and a signed one. Where f64 cannot tell them apart, neither is negative.
  return where(map_as({Fn::equal, DType::f64}, {a, b}), map_as({fn, DType::u64}, {a, b}), map_as(op, {a, b}), out);
}

/// Integers are whole already, and keep their type.
Tensor to_whole(Fn fn, const Tensor& x, const Tensor& out) {
  return map(is_floating(x.dtype()) ? fn : Fn::copy, {x}, out);
}

}  // namespace

Tensor cast(const Tensor& x, DType dtype) {
  return x.dtype() == dtype ? x : dispatch(Elementwise{Fn::cast, dtype}, {x});
}

Tensor where(const Tensor& condition, Operand if_true, Operand if_false, const Tensor& out) {
  return map(Fn::where, {cast(condition, DType::boolean), if_true, if_false}, out);
}

Tensor add(Operand a, Operand b, const Tensor& out) { return map(Fn::add, {a, b}, out); }
Tensor subtract(Operand a, Operand b, const Tensor& out) { return map(Fn::subtract, {a, b}, out); }
Tensor multiply(Operand a, Operand b, const Tensor& out) { return map(Fn::multiply, {a, b}, out); }
Tensor divide(Operand a, Operand b, const Tensor& out) { return map(Fn::divide, {a, b}, out); }
Tensor floor_divide(Operand a, Operand b, const Tensor& out) { return map(Fn::floor_divide, {a, b}, out); }
Tensor trunc_divide(Operand a, Operand b, const Tensor& out) { return map(Fn::trunc_divide, {a, b}, out); }
Tensor remainder(Operand a, Operand b, const Tensor& out) { return map(Fn::remainder, {a, b}, out); }
Tensor fmod(Operand a, Operand b, const Tensor& out) { return map(Fn::fmod, {a, b}, out); }
Tensor minimum(Operand a, Operand b, const Tensor& out) { return map(Fn::minimum, {a, b}, out); }
Tensor maximum(Operand a, Operand b, const Tensor& out) { return map(Fn::maximum, {a, b}, out); }
Tensor equal(Operand a, Operand b, const Tensor& out) { return compare(Fn::equal, a, b, out); }
Tensor not_equal(Operand a, Operand b, const Tensor& out) { return compare(Fn::not_equal, a, b, out); }
Tensor less(Operand a, Operand b, const Tensor& out) { return compare(Fn::less, a, b, out); }
Tensor less_equal(Operand a, Operand b, const Tensor& out) { return compare(Fn::less_equal, a, b, out); }
Tensor greater(Operand a, Operand b, const Tensor& out) { return compare(Fn::greater, a, b, out); }
Tensor greater_equal(Operand a, Operand b, const Tensor& out) { return compare(Fn::greater_equal, a, b, out); }
Tensor logical_and(Operand a, Operand b, const Tensor& out) { return map(Fn::logical_and, {a, b}, out); }
Tensor logical_or(Operand a, Operand b, const Tensor& out) { return map(Fn::logical_or, {a, b}, out); }
Tensor logical_xor(Operand a, Operand b, const Tensor& out) { return map(Fn::logical_xor, {a, b}, out); }
Tensor bitwise_and(Operand a, Operand b, const Tensor& out) { return map(Fn::bitwise_and, {a, b}, out); }
Tensor bitwise_or(Operand a, Operand b, const Tensor& out) { return map(Fn::bitwise_or, {a, b}, out); }
Tensor bitwise_xor(Operand a, Operand b, const Tensor& out) { return map(Fn::bitwise_xor, {a, b}, out); }
Tensor pow(Operand base, Operand exponent, const Tensor& out) { return map(Fn::pow, {base, exponent}, out); }
Tensor atan2(Operand y, Operand x, const Tensor& out) { return map(Fn::atan2, {y, x}, out); }
Tensor left_shift(Operand x, Operand count, const Tensor& out) { return map(Fn::left_shift, {x, count}, out); }
Tensor right_shift(Operand x, Operand count, const Tensor& out) { return map(Fn::right_shift, {x, count}, out); }
Tensor fma(Operand a, Operand b, Operand c, const Tensor& out) { return map(Fn::fma, {a, b, c}, out); }
Tensor clip(Operand x, Operand low, Operand high, const Tensor& out) { return map(Fn::clip, {x, low, high}, out); }
Tensor leaky_relu(const Tensor& x, Operand slope, const Tensor& out) { return map(Fn::leaky_relu, {x, slope}, out); }
Tensor elu(const Tensor& x, Operand alpha, const Tensor& out) { return map(Fn::elu, {x, alpha}, out); }
Tensor isnan(const Tensor& x, const Tensor& out) { return map(Fn::isnan, {x}, out); }
Tensor isinf(const Tensor& x, const Tensor& out) { return map(Fn::isinf, {x}, out); }
Tensor isfinite(const Tensor& x, const Tensor& out) { return map(Fn::isfinite, {x}, out); }
Tensor logical_not(const Tensor& x, const Tensor& out) { return map(Fn::logical_not, {x}, out); }
Tensor bitwise_not(const Tensor& x, const Tensor& out) { return map(Fn::bitwise_not, {x}, out); }
Tensor negative(const Tensor& x, const Tensor& out) { return map(Fn::negative, {x}, out); }
Tensor abs(const Tensor& x, const Tensor& out) { return map(Fn::abs, {x}, out); }
Tensor sign(const Tensor& x, const Tensor& out) { return map(Fn::sign, {x}, out); }
Tensor square(const Tensor& x, const Tensor& out) { return map(Fn::square, {x}, out); }
Tensor reciprocal(const Tensor& x, const Tensor& out) { return map(Fn::reciprocal, {x}, out); }
Tensor sqrt(const Tensor& x, const Tensor& out) { return map(Fn::sqrt, {x}, out); }
Tensor rsqrt(const Tensor& x, const Tensor& out) { return map(Fn::rsqrt, {x}, out); }
Tensor exp(const Tensor& x, const Tensor& out) { return map(Fn::exp, {x}, out); }
Tensor expm1(const Tensor& x, const Tensor& out) { return map(Fn::expm1, {x}, out); }
Tensor log(const Tensor& x, const Tensor& out) { return map(Fn::log, {x}, out); }
Tensor log1p(const Tensor& x, const Tensor& out) { return map(Fn::log1p, {x}, out); }
Tensor log2(const Tensor& x, const Tensor& out) { return map(Fn::log2, {x}, out); }
Tensor log10(const Tensor& x, const Tensor& out) { return map(Fn::log10, {x}, out); }
Tensor sin(const Tensor& x, const Tensor& out) { return map(Fn::sin, {x}, out); }
Tensor cos(const Tensor& x, const Tensor& out) { return map(Fn::cos, {x}, out); }
Tensor tan(const Tensor& x, const Tensor& out) { return map(Fn::tan, {x}, out); }
Tensor asin(const Tensor& x, const Tensor& out) { return map(Fn::asin, {x}, out); }
Tensor acos(const Tensor& x, const Tensor& out) { return map(Fn::acos, {x}, out); }
Tensor atan(const Tensor& x, const Tensor& out) { return map(Fn::atan, {x}, out); }
Tensor sinh(const Tensor& x, const Tensor& out) { return map(Fn::sinh, {x}, out); }
Tensor cosh(const Tensor& x, const Tensor& out) { return map(Fn::cosh, {x}, out); }
Tensor tanh(const Tensor& x, const Tensor& out) { return map(Fn::tanh, {x}, out); }
Tensor asinh(const Tensor& x, const Tensor& out) { return map(Fn::asinh, {x}, out); }
Tensor acosh(const Tensor& x, const Tensor& out) { return map(Fn::acosh, {x}, out); }
Tensor atanh(const Tensor& x, const Tensor& out) { return map(Fn::atanh, {x}, out); }
Tensor erf(const Tensor& x, const Tensor& out) { return map(Fn::erf, {x}, out); }
Tensor relu(const Tensor& x, const Tensor& out) { return map(Fn::relu, {x}, out); }
Tensor sigmoid(const Tensor& x, const Tensor& out) { return map(Fn::sigmoid, {x}, out); }
Tensor silu(const Tensor& x, const Tensor& out) { return map(Fn::silu, {x}, out); }
Tensor gelu(const Tensor& x, const Tensor& out) { return map(Fn::gelu, {x}, out); }
Tensor gelu_tanh(const Tensor& x, const Tensor& out) { return map(Fn::gelu_tanh, {x}, out); }
Tensor softplus(const Tensor& x, const Tensor& out) { return map(Fn::softplus, {x}, out); }
Tensor hard_sigmoid(const Tensor& x, const Tensor& out) { return map(Fn::hard_sigmoid, {x}, out); }
Tensor hard_swish(const Tensor& x, const Tensor& out) { return map(Fn::hard_swish, {x}, out); }
Tensor floor(const Tensor& x, const Tensor& out) { return to_whole(Fn::floor, x, out); }
Tensor ceil(const Tensor& x, const Tensor& out) { return to_whole(Fn::ceil, x, out); }
Tensor trunc(const Tensor& x, const Tensor& out) { return to_whole(Fn::trunc, x, out); }
Tensor round(const Tensor& x, const Tensor& out) { return to_whole(Fn::round, x, out); }

}  // namespace rabbet
