// The micro-kernels for products of 8-bit integers. No partial sum is narrower than 32 bits, so none saturates.
#pragma once

#include "backends/cpu/gemm/micro_kernels.h"

namespace rabbet::detail::cpu {

/// Its panels are bytes [runs, width, run], and its sums i32. It reads each row of a to the end of a run.
struct ByteKernel {
  PanelKernel panel;
  DType left_type;  ///< That a must be converted to.
  int64_t run;
  /// Makes such a panel of the rows [runs * run, width], in place.
  void (*interleave)(void* panel, int64_t runs);
};

/// For the best instruction set that this processor has. Each type is i8 or u8.
ByteKernel byte_kernel(DType left, DType right);

}  // namespace rabbet::detail::cpu
