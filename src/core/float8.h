// The two 8-bit floats. The host compiler and NVRTC both read this file.
// E4M3 has no infinity, so it saturates at 448. E5M2 is the upper half of an f16, and overflows as that does.
#pragma once

#include "core/convert.h"

namespace rabbet::detail::math {

#ifdef __CUDACC__
RABBET_INLINE unsigned bits_of(float value) { return __float_as_uint(value); }
RABBET_INLINE float float_of(unsigned bits) { return __uint_as_float(bits); }
#else
RABBET_INLINE unsigned bits_of(float value) { return __builtin_bit_cast(unsigned, value); }
RABBET_INLINE float float_of(unsigned bits) { return __builtin_bit_cast(float, bits); }
#endif

template <unsigned Mantissa>
struct Float8Format {
  RABBET_INLINE static unsigned char encode(float value) {
    const unsigned magnitude = bits_of(value) & 0x7fffffff;
    const unsigned normal = (magnitude - rebias + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
    // The last place of `carrier` is worth the least subnormal, so the addition does the rounding.
    constexpr unsigned carrier = least_normal + (dropped << 23);
    const unsigned subnormal = bits_of(float_of(magnitude) + float_of(carrier)) - carrier;
    const unsigned rounded = magnitude < least_normal ? subnormal : normal;
    const unsigned code = magnitude > 0x7f800000 ? nan : rounded < overflow ? rounded : overflow;
    return static_cast<unsigned char>(code | (bits_of(value) >> 24 & 0x80));
  }

  RABBET_INLINE static float decode(unsigned code) {
    const unsigned magnitude = code & 0x7f;
    const unsigned subnormal = bits_of(float_of(least_normal + (magnitude << dropped)) - float_of(least_normal));
    unsigned bits = magnitude >> Mantissa == 0 ? subnormal : (magnitude << dropped) + rebias;
    bits = magnitude > overflow ? 0x7fc00000 : has_infinity && magnitude == overflow ? 0x7f800000 : bits;
    return float_of(bits | (code & 0x80) << 24);
  }

 private:
  static constexpr bool has_infinity = Mantissa == 2;
  static constexpr unsigned dropped = 23 - Mantissa, rebias = (128 - (64 >> Mantissa)) << 23;
  static constexpr unsigned least_normal = rebias + (1 << 23);
  static constexpr unsigned overflow = has_infinity ? 0x7c : 0x7e, nan = has_infinity ? 0x7e : 0x7f;
};

using E4M3 = Float8Format<3>;
using E5M2 = Float8Format<2>;

}  // namespace rabbet::detail::math
