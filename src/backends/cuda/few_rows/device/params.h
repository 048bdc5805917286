// What these kernels and their launches agree on.
#pragma once

#include "backends/cuda/codegen/device/params.h"

namespace rabbet::detail::cuda {

constexpr int k_tile = 32;  ///< A quad of lanes loads these at once, 16 bytes each.

constexpr int few_rows_most_warps = 16;

constexpr int pooled_row_splits = 8;       ///< The blocks of a cluster, and the warps of a block.
constexpr int pooled_row_warp_pixels = 8;  ///< At most.

/// Weights of 2, 4 or 8 bits, in the order in which warps read them. A tile of 8 columns is a row of steps, in each of
/// which a lane gets 16 bytes of codes: its quad's column, and its own 8 K of each K tile. Neighbours along K lie in
/// the two halves of a word. The scales are an array [tiles, steps, 8, blocks], as are the zeros, less 2^(bits - 1).
struct PackedLayout {
  int bits;
  int block;  ///< At most a step. A longer one repeats its scale.
  int scale_size, zero_size;

  constexpr int step_k() const { return 512 / bits; }
  constexpr int steps(int k) const { return (k - 1) / step_k() + 1; }
  // Of a step.
  constexpr int blocks() const { return step_k() / block; }
  static constexpr int code_bytes() { return 16 * warp_size; }
  constexpr int scale_bytes() const { return 8 * blocks() * scale_size; }
  constexpr int zero_bytes() const { return 8 * blocks() * zero_size; }
};

struct PackedOperands {
  const void* codes;
  const void* scales;
  const void* zeros;
};

struct PackParams {
  const void* from;
  IndexSpace<4> places;  ///< Tiles, steps, columns, and the words or blocks of each.
  int n, row_size, step_k, block;
};

struct UnpackParams {
  PackedOperands weights;
  IndexSpace<2> steps;  ///< By tile.
  int n, k;
};

template <class T = void, class Bias = void, class Result = void>
struct FewRowsParams {
  Operand<const T, 2> a;  ///< By row, and then by the pixel that is pooled.
  Operand<const T, 1> b;  ///< By column.
  PackedOperands packed;  ///< Or else these.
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
  PackedOperands packed;  ///< Or else these.
  int column_stride, m;
  int width;  ///< The columns of each part of the product.
};

/// A row of A or a column of B in shared memory. The padding puts neighbours in different banks.
constexpr int gemv_row_bytes(int k) { return (2 * k + 63) / 128 * 128 + 64; }

/// How 8 columns pass through shared memory, a chunk of K to a stage.
struct GemvStaging {
  int chunks, chunk_k;
  int steps;  ///< That a warp takes in a chunk, at most.
  int stage_bytes;
  int row_bytes;  ///< Of A.
};

constexpr GemvStaging dense_staging(int k) {
  const int chunks = (k + 1023) / 1024;
  const int chunk_k = ((k - 1) / chunks / k_tile + 1) * k_tile;
  return {chunks, chunk_k, (chunk_k - 1) / (gemv_warps * k_tile) + 1, 8 * gemv_row_bytes(chunk_k), gemv_row_bytes(k)};
}

/// Each element of A is so many 16-bit terms.
constexpr GemvStaging packed_staging(int k, PackedLayout layout, int terms) {
  const int all_steps = layout.steps(k);
  const int chunks = (all_steps - 1) / (4 * gemv_warps) + 1;
  const int steps = (all_steps - 1) / (chunks * gemv_warps) + 1;
  const int chunk_steps = chunks == 1 ? all_steps : steps * gemv_warps;
  return {chunks, chunk_steps * layout.step_k(), steps,
          chunk_steps * (PackedLayout::code_bytes() + layout.scale_bytes() + layout.zero_bytes()),
          2 * terms * all_steps * layout.step_k()};
}

}  // namespace rabbet::detail::cuda
