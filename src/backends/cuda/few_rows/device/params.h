// What these kernels and their launches agree on.
#pragma once

#include "backends/cuda/codegen/device/params.h"

namespace rabbet::detail::cuda {

constexpr int k_tile = 32;  ///< A quad of lanes loads these at once, 16 bytes each.

constexpr int few_rows_most_warps = 16;

constexpr int pooled_row_splits = 8;       ///< The blocks of a cluster, and the warps of a block.
constexpr int pooled_row_warp_pixels = 8;  ///< At most.

template <class T = void, class Bias = void, class Result = void>
struct FewRowsParams {
  Operand<const T, 2> a;  ///< By row, and then by the pixel that is pooled.
  Operand<const T, 1> b;  ///< By column.
  Operand<Result, 2> result;
  const Bias* bias;
  Operand<const T, 1> residual;
  int m, n, k, pixels;
};

}  // namespace rabbet::detail::cuda
