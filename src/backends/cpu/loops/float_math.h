// The f32 functions that networks spend their time in, without branches or calls, so that loops over them vectorise.
// Each is within 3 ulp. Multiply-adds are spelled out, so that a loop's tail gives the same bits as its body.
//
// Highway includes this once for each instruction set, which is what the toggling guard is for.
#if defined(RABBET_FLOAT_MATH_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RABBET_FLOAT_MATH_H
#undef RABBET_FLOAT_MATH_H
#else
#define RABBET_FLOAT_MATH_H
#endif

#include <hwy/highway.h>

#include "backends/cpu/loops/half.h"
#include "graph/scalar_math.h"

HWY_BEFORE_NAMESPACE();
namespace rabbet::detail::cpu::HWY_NAMESPACE {

RABBET_INLINE float mul_add(float a, float b, float c) { return HWY_NATIVE_FMA ? __builtin_fmaf(a, b, c) : a * b + c; }

// As in scalar_math.h, but as two selects: compilers give up on a loop that nests the short-circuit form.
RABBET_INLINE float lesser(float a, float b) {
  const float ordered = a < b ? a : b;
  return a != a ? a : ordered;
}

RABBET_INLINE float greater(float a, float b) {
  const float ordered = a > b ? a : b;
  return a != a ? a : ordered;
}

/// The constant term comes first.
template <class... Rest>
RABBET_INLINE float polynomial(float x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return mul_add(polynomial(x, rest...), x, first);
  }
}

// The first part is short enough that its product with an exponent is exact.
constexpr float ln2_high = 0x1.62e4p-1F;
constexpr float ln2_low = 0x1.7f7d1cp-20F;

RABBET_INLINE float power_of_two(std::int32_t exponent) { return float_of((exponent + 127U) << 23); }

/// Writes e^x as 2^exponent * (1 + result).
RABBET_INLINE float split_exp(float x, std::int32_t& exponent) {
  constexpr float shifter = 0x1.8p23F;  // adding it rounds to a whole number, and leaves that in the low bits
  const float shifted = mul_add(x, 1.44269504F, shifter);
  const float n = shifted - shifter;
  const float r = mul_add(n, -ln2_low, mul_add(n, -ln2_high, x));
  exponent = static_cast<std::int32_t>(bits_of(shifted) - bits_of(shifter));
  // Taylor's series, in pairs of terms that do not wait for one another.
  const float pairs = polynomial(r * r, polynomial(r, 1.0F / 2, 1.0F / 6), polynomial(r, 1.0F / 24, 1.0F / 120),
                                 polynomial(r, 1.0F / 720, 1.0F / 5040));
  return mul_add(r * r, pairs, r);
}

RABBET_INLINE float exp(float x) {
  std::int32_t exponent = 0;
  const float mantissa = 1 + split_exp(x > 89 ? 89 : x, exponent);
  // Two factors reach the subnormals and infinity. Masked values skip the underflow, which is slow on some processors.
  const float scaled = x < -104 ? 0 : mantissa * power_of_two(exponent >> 1);
  return scaled * power_of_two(x < -104 ? 0 : exponent - (exponent >> 1));
}

RABBET_INLINE float expm1(float x) {
  std::int32_t exponent = 0;
  const float rest = split_exp(x > 89 ? 89 : x < -20 ? -20 : x, exponent);
  const float half_scale = power_of_two(exponent - 1);
  return exponent == 0 ? __builtin_copysignf(rest, x) : 2 * mul_add(half_scale, rest, half_scale - 0.5F);
}

RABBET_INLINE float tanh(float x) {
  const float magnitude = __builtin_fabsf(x);
  std::int32_t exponent = 0;
  const float rest = split_exp(magnitude > 10 ? 20 : 2 * magnitude, exponent);
  const float grown = mul_add(power_of_two(exponent), rest, power_of_two(exponent) - 1);
  return __builtin_copysignf(grown / (grown + 2), x);
}

RABBET_INLINE float log(float x) {
  // x = 2^exponent * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). Then log(1 + f) = 2 atanh(s).
  const bool subnormal = x < 0x1p-126F;
  const std::uint32_t bits = bits_of(subnormal ? x * 0x1p23F : x);
  const std::int32_t exponent = static_cast<std::int32_t>(bits - bits_of(0.70710678F)) >> 23;
  const float f = float_of(bits - (static_cast<std::uint32_t>(exponent) << 23)) - 1;
  const float s = f / (2 + f);
  const float series = s * s * polynomial(s * s, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9, 2.0F / 11);
  const float n = static_cast<float>(exponent) - (subnormal ? 23.0F : 0.0F);
  float result = mul_add(n, ln2_high, mul_add(n, ln2_low, mul_add(s, series - f, f)));
  result = x < __builtin_inff() ? result : x;
  result = x < 0 ? __builtin_nanf("") : result;
  return x == 0 ? -__builtin_inff() : result;
}

RABBET_INLINE float log1p(float x) {
  const float sum = 1 + x;
  const float lost = (x - (sum - 1)) / sum;  // NaN at the ends of the range, where the logarithm is infinite
  return __builtin_copysignf(log(sum) + (lost == lost ? lost : 0), x);
}

/// Both polynomials are minimax fits: of erf(x) / x - 1 below 1, and of log(erfc(x)) from there to 4.
RABBET_INLINE float erf(float x) {
  const float magnitude = __builtin_fabsf(x);
  const float near = polynomial(x * x, 0.128379166F, -0.37612626F, 0.112835854F, -0.0268538091F, 0.00518832309F,
                                -0.000801014714F, 7.85368829e-05F);
  const float far = polynomial((magnitude > 4 ? 4 : magnitude) - 1, -1.84960556F, -2.63896561F, -0.843135297F,
                               -0.0414247178F, 0.00974959601F, -0.00171377882F, 0.000154264184F);
  std::int32_t exponent = 0;
  const float mantissa = 1 + split_exp(far, exponent);
  return magnitude < 1 ? mul_add(x, near, x) : __builtin_copysignf(1 - mantissa * power_of_two(exponent), x);
}

}  // namespace rabbet::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
