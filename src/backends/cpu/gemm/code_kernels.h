// The micro-kernels for f32 times block-quantised weights, compiled once for each instruction set.
#pragma once

#include "backends/cpu/gemm/micro_kernels.h"

namespace rabbet::detail::cpu {

/// A panel is as wide as those of f32. Each of its runs is a row of f32 scales, perhaps one of f32 zeros, and then rows
/// of 32-bit words. A word holds the next few codes of its column, low bits first.
struct CodeLayout {
  int64_t bits = 4;
  int64_t run = 32;
  bool has_zeros = false;

  int64_t words() const { return run * bits / 32; }
};

/// The most rows for which unpacking in registers is the faster way.
constexpr int64_t few_code_rows = 4;

struct CodeKernels {
  /// Unpacks in registers, for few rows and whole runs.
  void (*multiply)(const PanelProduct& product, const CodeLayout& layout);
  /// Writes some runs as a panel of f32.
  void (*unpack)(const void* panel, const CodeLayout& layout, int64_t runs, float* to);
};

/// For the best instruction set that this processor has.
const CodeKernels& code_kernels();

}  // namespace rabbet::detail::cpu
