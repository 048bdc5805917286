// Operations on each element. Operands broadcast and promote as in NumPy.
// With `out`, the result is written there. The result broadcasts to its shape. It may overlap an operand, and may have
// another dtype of the same or a higher kind (bool, integer, float).
#pragma once

#include <type_traits>

#include "rabbet/tensor.h"

namespace rabbet {

/// A tensor or a C++ number, as a function argument. It refers to the tensor, so do not store one.
class Operand {
 public:
  Operand(const Tensor& tensor) : tensor_(&tensor) {}
  Operand(Scalar scalar) : scalar_(scalar) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Operand(T number) : scalar_(number) {}

 private:
  friend struct detail::Access;
  const Tensor* tensor_ = nullptr;
  Scalar scalar_ = 0;
};

/// Floats round to nearest. A float becomes an integer by truncation, saturating, with NaN as 0. Integers wrap.
/// Narrower floats are reached through f32. Returns `x` itself if it has that type.
Tensor cast(const Tensor& x, DType dtype);

// Arithmetic. Integers wrap around; dividing one by zero gives 0, and so does the remainder.
Tensor add(Operand a, Operand b, const Tensor& out = {});
Tensor subtract(Operand a, Operand b, const Tensor& out = {});
Tensor multiply(Operand a, Operand b, const Tensor& out = {});
/// True division: integers give a float.
Tensor divide(Operand a, Operand b, const Tensor& out = {});
/// The quotient rounded down, as Python's `//`.
Tensor floor_divide(Operand a, Operand b, const Tensor& out = {});
/// The quotient rounded toward zero, as C's `/` on integers.
Tensor trunc_divide(Operand a, Operand b, const Tensor& out = {});
/// Floored: it has the sign of `b`, as Python's `%`.
Tensor remainder(Operand a, Operand b, const Tensor& out = {});
/// Truncated: it has the sign of `a`, as C's `%`.
Tensor fmod(Operand a, Operand b, const Tensor& out = {});
/// Exact on integers, where a negative exponent truncates toward zero.
Tensor pow(Operand base, Operand exponent, const Tensor& out = {});
/// a * b + c, rounded once.
Tensor fma(Operand a, Operand b, Operand c, const Tensor& out = {});
/// NaN if either is.
Tensor minimum(Operand a, Operand b, const Tensor& out = {});
Tensor maximum(Operand a, Operand b, const Tensor& out = {});
Tensor clip(Operand x, Operand low, Operand high, const Tensor& out = {});
Tensor where(const Tensor& condition, Operand if_true, Operand if_false, const Tensor& out = {});
Tensor atan2(Operand y, Operand x, const Tensor& out = {});

Tensor equal(Operand a, Operand b, const Tensor& out = {});
Tensor not_equal(Operand a, Operand b, const Tensor& out = {});
Tensor less(Operand a, Operand b, const Tensor& out = {});
Tensor less_equal(Operand a, Operand b, const Tensor& out = {});
Tensor greater(Operand a, Operand b, const Tensor& out = {});
Tensor greater_equal(Operand a, Operand b, const Tensor& out = {});
Tensor isnan(const Tensor& x, const Tensor& out = {});
Tensor isinf(const Tensor& x, const Tensor& out = {});
Tensor isfinite(const Tensor& x, const Tensor& out = {});

// Logical operations take any type: zero is false.
Tensor logical_and(Operand a, Operand b, const Tensor& out = {});
Tensor logical_or(Operand a, Operand b, const Tensor& out = {});
Tensor logical_xor(Operand a, Operand b, const Tensor& out = {});
Tensor logical_not(const Tensor& x, const Tensor& out = {});

// Bitwise operations take integers and bool. A shift by a negative count, or by the width or more, shifts all bits out.
Tensor bitwise_and(Operand a, Operand b, const Tensor& out = {});
Tensor bitwise_or(Operand a, Operand b, const Tensor& out = {});
Tensor bitwise_xor(Operand a, Operand b, const Tensor& out = {});
Tensor bitwise_not(const Tensor& x, const Tensor& out = {});
Tensor left_shift(Operand x, Operand count, const Tensor& out = {});
Tensor right_shift(Operand x, Operand count, const Tensor& out = {});

Tensor negative(const Tensor& x, const Tensor& out = {});
Tensor abs(const Tensor& x, const Tensor& out = {});
Tensor sign(const Tensor& x, const Tensor& out = {});
Tensor square(const Tensor& x, const Tensor& out = {});
Tensor floor(const Tensor& x, const Tensor& out = {});
Tensor ceil(const Tensor& x, const Tensor& out = {});
Tensor trunc(const Tensor& x, const Tensor& out = {});
/// Ties go to the even number.
Tensor round(const Tensor& x, const Tensor& out = {});

// These give a float for integers.
Tensor reciprocal(const Tensor& x, const Tensor& out = {});
Tensor sqrt(const Tensor& x, const Tensor& out = {});
Tensor rsqrt(const Tensor& x, const Tensor& out = {});
Tensor exp(const Tensor& x, const Tensor& out = {});
Tensor expm1(const Tensor& x, const Tensor& out = {});
Tensor log(const Tensor& x, const Tensor& out = {});
Tensor log1p(const Tensor& x, const Tensor& out = {});
Tensor log2(const Tensor& x, const Tensor& out = {});
Tensor log10(const Tensor& x, const Tensor& out = {});
Tensor sin(const Tensor& x, const Tensor& out = {});
Tensor cos(const Tensor& x, const Tensor& out = {});
Tensor tan(const Tensor& x, const Tensor& out = {});
Tensor asin(const Tensor& x, const Tensor& out = {});
Tensor acos(const Tensor& x, const Tensor& out = {});
Tensor atan(const Tensor& x, const Tensor& out = {});
Tensor sinh(const Tensor& x, const Tensor& out = {});
Tensor cosh(const Tensor& x, const Tensor& out = {});
Tensor tanh(const Tensor& x, const Tensor& out = {});
Tensor asinh(const Tensor& x, const Tensor& out = {});
Tensor acosh(const Tensor& x, const Tensor& out = {});
Tensor atanh(const Tensor& x, const Tensor& out = {});
Tensor erf(const Tensor& x, const Tensor& out = {});

// Activations. Each keeps NaN.
Tensor relu(const Tensor& x, const Tensor& out = {});
Tensor leaky_relu(const Tensor& x, Operand slope = 0.01, const Tensor& out = {});
Tensor elu(const Tensor& x, Operand alpha = 1.0, const Tensor& out = {});
Tensor sigmoid(const Tensor& x, const Tensor& out = {});
Tensor silu(const Tensor& x, const Tensor& out = {});
/// The exact form, with erf.
Tensor gelu(const Tensor& x, const Tensor& out = {});
Tensor gelu_tanh(const Tensor& x, const Tensor& out = {});
Tensor softplus(const Tensor& x, const Tensor& out = {});
/// clip(x / 6 + 1 / 2, 0, 1).
Tensor hard_sigmoid(const Tensor& x, const Tensor& out = {});
Tensor hard_swish(const Tensor& x, const Tensor& out = {});

inline Tensor operator+(Operand a, Operand b) { return add(a, b); }
inline Tensor operator-(Operand a, Operand b) { return subtract(a, b); }
inline Tensor operator*(Operand a, Operand b) { return multiply(a, b); }
inline Tensor operator/(Operand a, Operand b) { return divide(a, b); }
inline Tensor operator%(Operand a, Operand b) { return remainder(a, b); }
inline Tensor operator&(Operand a, Operand b) { return bitwise_and(a, b); }
inline Tensor operator|(Operand a, Operand b) { return bitwise_or(a, b); }
inline Tensor operator^(Operand a, Operand b) { return bitwise_xor(a, b); }
inline Tensor operator<<(Operand a, Operand b) { return left_shift(a, b); }
inline Tensor operator>>(Operand a, Operand b) { return right_shift(a, b); }
inline Tensor operator==(Operand a, Operand b) { return equal(a, b); }
inline Tensor operator!=(Operand a, Operand b) { return not_equal(a, b); }
inline Tensor operator<(Operand a, Operand b) { return less(a, b); }
inline Tensor operator<=(Operand a, Operand b) { return less_equal(a, b); }
inline Tensor operator>(Operand a, Operand b) { return greater(a, b); }
inline Tensor operator>=(Operand a, Operand b) { return greater_equal(a, b); }
inline Tensor operator-(const Tensor& x) { return negative(x); }
inline Tensor operator~(const Tensor& x) { return bitwise_not(x); }
inline Tensor operator!(const Tensor& x) { return logical_not(x); }

// These write in place, so views and copies of `a` see the change.
inline Tensor operator+=(const Tensor& a, Operand b) { return add(a, b, a); }
inline Tensor operator-=(const Tensor& a, Operand b) { return subtract(a, b, a); }
inline Tensor operator*=(const Tensor& a, Operand b) { return multiply(a, b, a); }
inline Tensor operator/=(const Tensor& a, Operand b) { return divide(a, b, a); }

}  // namespace rabbet
