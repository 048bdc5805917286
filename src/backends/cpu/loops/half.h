// Conversions of f16 and bf16 that have no branches, so that loops over them vectorise.
#pragma once

#include <cstdint>

#include "core/float8.h"

namespace rabbet::detail::cpu {

using math::bits_of, math::float_of;

RABBET_INLINE float bf16_to_f32(std::uint32_t bits) { return float_of(bits << 16); }

RABBET_INLINE std::uint16_t round_to_bf16(float value) {
  const std::uint32_t bits = bits_of(value);
  const std::uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
  return static_cast<std::uint16_t>((value != value ? bits | 0x400000 : rounded) >> 16);
}

RABBET_INLINE float f16_to_f32(std::uint32_t bits) {
  const std::uint32_t magnitude = bits & 0x7fff;
  const std::uint32_t rebiased = (magnitude << 13) + ((magnitude >= 0x7c00 ? 255U - 31 : 127U - 15) << 23);
  const std::uint32_t subnormal = bits_of(static_cast<float>(static_cast<std::int32_t>(magnitude)) * 0x1p-24F);
  return float_of((magnitude < 0x400 ? subnormal : rebiased) | (bits & 0x8000) << 16);
}

RABBET_INLINE std::uint16_t round_to_f16(float value) {
  const std::uint32_t magnitude = bits_of(value) & 0x7fffffff;
  const std::uint32_t normal = (magnitude - ((127U - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // The last place of 0.5 is worth 2^-24, so the addition does the rounding.
  const std::uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
  std::uint32_t bits = magnitude < bits_of(0x1p-14F) ? subnormal : normal;
  bits = magnitude >= bits_of(0x1p16F) ? 0x7c00 : bits;
  bits = magnitude > 0x7f800000 ? 0x7e00 : bits;
  return static_cast<std::uint16_t>(bits | (bits_of(value) >> 16 & 0x8000));
}

}  // namespace rabbet::detail::cpu
