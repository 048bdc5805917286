// The loops that are compiled once for each instruction set.
#pragma once

#include <array>

#include "backends/cpu/loops/loops.h"

namespace rabbet::detail::cpu {

struct VectorLoops {
  /// The rows of elementwise.def on f32.
  Loop (*elementwise)(Fn fn);
  /// Between f32 and the floats of 8 and 16 bits.
  Loop (*widening)(DType from);
  Loop (*narrowing)(DType to);
  /// What surrounds a product of 8-bit integers. These give null for the rest.
  Loop (*integer_conversion)(DType from, DType to);
  Loop (*i32_arithmetic)(Fn fn);
  /// Of 1, 2, 4 and 8 bytes.
  std::array<RectangleCopy, 4> copies;
  void (*add_to_totals)(double* totals, const float* values, int64_t count);
  float (*sum)(const float* values, int64_t count);
  float (*min)(const float* values, int64_t count);
  float (*max)(const float* values, int64_t count);
};

/// For the best instruction set that this processor has.
const VectorLoops& vector_loops();

}  // namespace rabbet::detail::cpu
