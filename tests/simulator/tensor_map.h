#pragma once

#include "ptx.h"

namespace simulator {

/// What the simulator keeps in a CUtensorMap. Axis 0 is the innermost.
struct TensorMap {
  static constexpr u32 valid = 0x70616d74;

  u32 tag = valid;
  u8 rank = 0, element_bytes = 0;
  u8 swizzle_span = 16;  ///< 16 is no swizzle
  bool im2col = false;
  u64 address = 0;
  std::array<u64, 5> sizes{};
  std::array<u64, 4> strides{};  ///< in bytes, from axis 1
  std::array<u16, 5> box{};      ///< for im2col: channels, then pixels
  std::array<int16_t, 3> lower{}, upper{};
  std::array<u8, 5> steps{};
  bool fills_with_nan = false, rounds_to_tf32 = false;
};
static_assert(sizeof(TensorMap) <= 128);

}  // namespace simulator
