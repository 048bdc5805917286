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

constexpr int gemv_warps = 8;
constexpr int gemv_threads = gemv_warps * warp_size;
constexpr int gemv_most_sums = 4;  ///< Over a row, in its prologue.

constexpr int gemv_most_stages = 16;
constexpr int gemv_header_bytes =
    8 * gemv_most_stages + 4 * gemv_most_sums * gemv_warps;  ///< Mbarriers, and those sums.

struct GemvParams {
  const void* b;
  int column_stride, m;
  int width;  ///< The columns of each part of the product.
};

constexpr int gemv_chunks(int k) { return (k + 1023) / 1024; }
constexpr int gemv_chunk_k(int k) { return ((k - 1) / gemv_chunks(k) / k_tile + 1) * k_tile; }
/// A row of A or a column of B in shared memory. The padding puts neighbours in different banks.
constexpr int gemv_row_bytes(int k) { return (2 * k + 63) / 128 * 128 + 64; }

}  // namespace rabbet::detail::cuda
