// What the GEMM kernels of every architecture and their launches agree on.
#pragma once

#include "backends/cuda/codegen/device/params.h"

namespace rabbet::detail::cuda {

/// Split-K exchanges accumulators in units of four a lane.
constexpr int unit_elements = 4 * warp_size;
constexpr int unit_bytes = 4 * unit_elements;

/// How a filter slides along one axis.
struct FilterAxis {
  unsigned taps, stride, dilation, padding;
};

enum class Groups : unsigned char {
  none,
  apart,  ///< A tile lies within one group, and reads only its channels.
  mixed,  ///< A tile reads other groups' channels too, and multiplies them by zeros.
};

/// The filters of a block, where groups are mixed.
constexpr int block_filters = 64;

/// One GEMM's operands by their addresses: see implicit_gemm.cuh. A matrix is an image of one line.
struct GemmSource {
  const void *a, *b;
  FastDivmod width, height, depth;  ///< Of the result.
  FastDivmod tap_k;                 ///< What a tap takes of K: its channels, and maybe zeros after them.
  FastDivmod filter_width, filter_height, group_filters;
  FilterAxis z, y, x;
  unsigned image_depth, image_height, image_width, pitch, channels, k;
  unsigned a_batch_stride, b_batch_stride, b_stride;
};

/// See split_f32.cuh. Split weights are runs of so many K, each as its high, its middle and its low parts.
constexpr int f32_parts = 3;
constexpr int split_k_tile = 32;

struct SplitParams {
  Operand<const float, 4> from;  ///< Over the batch, the columns, the taps and the channels.
  IndexSpace<3> vectors;  ///< Of 8 K each, by batch, column and K. Or with the last two exchanged, if `is_turned`.
  FastDivmod tap_k;
  unsigned columns, taps, channels, k, is_turned;
};

/// How results leave the registers.
enum class StoreMode : unsigned char {
  tma,     ///< Through shared memory: aligned rows of 16-bit results, or of a product of codes.
  bulk,    ///< The same for a tile as wide as a dense result: 16 rows at once, since boxes would split cache lines.
  vector,  ///< Straight from registers, four columns a lane.
  pairs,   ///< The same, with two.
  scalar,  ///< The same, where rows are not aligned or have an odd length.
  none,    ///< The result only feeds the next GEMM.
};

template <class T = void, class Result = void, class Bias = void>
struct EpilogueParams {
  TensorMap result_map, residual_map;
  Operand<Result, 1> result;  ///< With the rows of the whole batch in one run.
  Operand<const T, 1> residual;
  const Bias* bias;
  unsigned m, n;
};

}  // namespace rabbet::detail::cuda
