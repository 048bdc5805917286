// The arithmetic of elementwise.def, as a struct for each row: `add_op::apply(a, b)`.
// The host compiler and NVRTC both read this file, so that every device computes the same formula.
#pragma once

#include "core/convert.h"

#ifndef __CUDACC__
#include <cmath>
#include <limits>
#endif

namespace rabbet::detail::math {

#ifdef __CUDACC__
template <class T>
RABBET_INLINE T infinity() {
  return __int_as_float(0x7f800000);
}
#else
using std::acos, std::acosh, std::asin, std::asinh, std::atan, std::atan2, std::atanh, std::ceil, std::cos, std::cosh,
    std::erf, std::exp, std::expm1, std::fabs, std::floor, std::fma, std::fmod, std::log, std::log10, std::log1p,
    std::log2, std::pow, std::rint, std::sin, std::sinh, std::sqrt, std::tan, std::tanh, std::trunc;

template <class T>
RABBET_INLINE T infinity() {
  return std::numeric_limits<T>::infinity();
}
#endif

/// An attention bias from here down absorbs any finite score.
constexpr float hiding_bias = -1e20F;

template <class T>
RABBET_INLINE bool is_nan(T a) {
  return a != a;
}

template <class T>
RABBET_INLINE bool is_negative(T a) {
  if constexpr (is_signed<T>) return a < 0;
  return false;
}

/// The operand in a type whose arithmetic wraps around. NVRTC assumes that signed integers never overflow, and would
/// fold a + 1 > a to true.
template <class T>
RABBET_INLINE auto wrapping(T a) {
  if constexpr (is_float<T>) {
    return a;
  } else if constexpr (sizeof(T) == 8) {
    return static_cast<unsigned long long>(a);
  } else {
    return static_cast<unsigned>(+a);
  }
}

template <class T>
RABBET_INLINE T magnitude(T a) {
  if constexpr (is_float<T>) return fabs(a);
  return is_negative(a) ? T(-wrapping(a)) : a;
}

// Unlike fmin and fmax, these keep NaN.
template <class T>
RABBET_INLINE T lesser(T a, T b) {
  return a < b || is_nan(a) ? a : b;
}

template <class T>
RABBET_INLINE T greater(T a, T b) {
  return a > b || is_nan(a) ? a : b;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
// One instruction in place of three.
RABBET_INLINE float lesser(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

RABBET_INLINE float greater(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

template <class T>
RABBET_INLINE T times(T a, T b) {
  if constexpr (is_bool<T>) {
    return a && b;
  } else {
    return T(wrapping(a) * wrapping(b));
  }
}

template <class T>
RABBET_INLINE T multiply_add(T a, T b, T c) {
  if constexpr (is_float<T>) {
    return fma(a, b, c);
  } else {
    return T(wrapping(a) * wrapping(b) + wrapping(c));
  }
}

// Integer division traps on a zero divisor, and on the minimum over -1.
template <class T>
RABBET_INLINE T truncated_quotient(T a, T b) {
  if constexpr (is_float<T>) {
    return trunc(a / b);
  } else {
    return b == 0 ? T(0) : is_signed<T> && b == T(-1) ? T(-wrapping(a)) : T(a / b);
  }
}

template <class T>
RABBET_INLINE T truncated_remainder(T a, T b) {
  if constexpr (is_float<T>) {
    return fmod(a, b);
  } else {
    return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
  }
}

template <class T>
RABBET_INLINE T floored_remainder(T a, T b) {
  const T rest = truncated_remainder(a, b);
  return rest != 0 && is_negative(rest) != is_negative(b) ? T(rest + b) : rest;
}

template <class T>
RABBET_INLINE T floored_quotient(T a, T b) {
  const T rest = truncated_remainder(a, b);
  const T correction = T(rest != 0 && is_negative(rest) != is_negative(b));
  if constexpr (is_float<T>) {
    // floor(a / b) would be one too high where the division rounds up to a whole number.
    return b == 0 ? a / b : rint((a - rest) / b) - correction;
  } else {
    return T(truncated_quotient(a, b) - correction);
  }
}

template <class T>
RABBET_INLINE T power(T base, T exponent) {
  if constexpr (is_float<T>) {
    return pow(base, exponent);
  } else {
    if (is_negative(exponent) && magnitude(base) != 1) return 0;
    unsigned long long result = 1;
    auto factor = static_cast<unsigned long long>(static_cast<long long>(+base));
    for (auto rest = static_cast<unsigned long long>(static_cast<long long>(+exponent)); rest != 0; rest >>= 1) {
      if ((rest & 1) != 0) result *= factor;
      factor *= factor;
    }
    return T(result);
  }
}

template <class T>
RABBET_INLINE bool shift_fits(T count) {
  return !is_negative(count) && count < T(bits_in<T>);
}

template <class T>
RABBET_INLINE T bit_field(T word, T first, T count) {
  constexpr unsigned last = bits_in<T> - 1;
  const T at_top = T(wrapping(word) << ((0 - wrapping(first) - wrapping(count)) & last));
  return T(at_top >> ((0 - wrapping(count)) & last));
}

/// For magnitudes below 2^22. Like an integer, it is never -0.
template <class T>
RABBET_INLINE T small_rint(T a) {
  return rint(a) + T(0);
}

#ifdef __CUDA_ARCH__
// A GPU adds eight times as fast as it rounds.
RABBET_INLINE float small_rint(float a) { return __fadd_rn(__fadd_rn(a, 0x1.8p23F), -0x1.8p23F); }
#endif

template <class T>
RABBET_INLINE T scaled_byte(T a, T scale, T zero) {
  return ((a > T(0) ? small_rint(lesser(a, T(255))) : T(0)) - zero) * scale + T(0);
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
// One instruction rounds and saturates. The byte needs none to become a float: as it is, it is a subnormal one.
RABBET_INLINE float scaled_byte(float a, float scale, float zero) {
  unsigned bits;
  asm("cvt.rni.sat.u8.f32 %0, %1;" : "=r"(bits) : "f"(a));
  const float sign = copysignf(1, scale);  // taken first, so that no result is -0
  return fmaf(__uint_as_float(bits), sign * 0x1p127F, sign * zero * -0x1p-22F) * (fabsf(scale) * 0x1p22F);
}
#endif

template <class T>
RABBET_INLINE T unit_ramp(T a) {
  return lesser(greater(a * T(1.0 / 6) + T(0.5), T(0)), T(1));
}

/// The SplitMix64 finaliser.
RABBET_INLINE unsigned long long scramble(unsigned long long x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// Which compute types each domain has, and what each kind of result is.
namespace domain {
template <class T>
inline constexpr bool any_type = true;
template <class T>
inline constexpr bool number = !is_bool<T>;
template <class T>
inline constexpr bool real = is_float<T>;
template <class T>
inline constexpr bool bits = !is_float<T>;
template <class T>
inline constexpr bool integer = !is_float<T> && !is_bool<T>;
template <class T>
inline constexpr bool truth = is_bool<T>;
}  // namespace domain

namespace result {
template <class T>
using smooth = T;
template <class T>
using stepped = T;
template <class T>
using boolean = bool;
}  // namespace result

// NOLINTBEGIN(bugprone-macro-parentheses)
#define RABBET_OP(name, operand_count, types, kind, expression)                                               \
  struct name##_op {                                                                                          \
    static constexpr int operands = operand_count;                                                            \
    template <class T>                                                                                        \
    static constexpr bool takes = domain::types<T>;                                                           \
    template <class T>                                                                                        \
    RABBET_INLINE static result::kind<T> apply(T a, [[maybe_unused]] T b = T(), [[maybe_unused]] T c = T()) { \
      return static_cast<result::kind<T>>(expression);                                                        \
    }                                                                                                         \
  };
// NOLINTEND(bugprone-macro-parentheses)
#include "graph/elementwise.def"
#undef RABBET_OP

}  // namespace rabbet::detail::math
