// What these kernels and their launches agree on.
#pragma once

#include "backends/cuda/codegen/device/gemm_params.h"

namespace rabbet::detail::cuda {

constexpr int most_stages = 16;
constexpr int barrier_bytes = box_alignment;  ///< Ahead of the stages.
/// What a warp's epilogue moves at a time.
constexpr int subtile_bytes = warp_rows * box_row_bytes;
/// One GEMM's A and B. Its K tiles are 64 channels each, tap after tap.
struct GemmOperands {
  TensorMap a, b;
  FastDivmod tap_k_tiles, filter_width, filter_height;
  unsigned k_tiles, is_im2col;
  FilterAxis z, y, x;
  unsigned a_is_batched, b_is_batched;  ///< 0 for one matrix that serves the whole batch.
};

/// A convolution with groups: see groups.cuh.
struct GroupParams {
  FastDivmod filters;  ///< Of a group, as are the channels.
  unsigned channels;
  unsigned span;  ///< The channels that a block of filters reads.
  const void *image, *weights;
  unsigned depth, height, width, pitch;  ///< Of the image.
};

/// The sum of `Count` GEMMs, such as a residual block's last convolution and its shortcut.
template <int Count>
struct MainloopParams {
  GemmOperands gemms[Count];
  FastDivmod tiles_m, tiles_n;      ///< Those of a multicast cluster count as one.
  FastDivmod width, height, depth;  ///< Of a convolution's result.
  GroupParams groups;
  unsigned tiles, k_tiles, stages;
  bool b_is_constant, backward;
};

/// See hopper/codes.h.
struct CodeWeightsParams {
  Operand<const unsigned char, 1> from;       ///< By column.
  IndexSpace<5> vectors;                      ///< By column, line of the filter, tap along it, pixel and channel.
  unsigned run, columns, taps, skipped_taps;  ///< The last three are of the filter as it was.
};

/// Over the columns of a row that one tile holds. See deferred_norm.cuh for these three.
struct alignas(8) RowMoments {
  float sum, squares;
};

/// After the folded weights, for each column. Then come the scale of those weights, and room to find it.
struct alignas(8) ColumnTerms {
  float sum, shift;
};

template <class T = void, class Gain = void, class Shift = void>
struct NormParams {
  const T *source, *weights;
  const Gain* gain;
  const Shift* shift;
  unsigned rows, width, columns, parts, part_width;
  float epsilon, share;  ///< The reciprocal of the width.
};
constexpr int most_moment_parts = 8;

/// See halo.cuh.
constexpr int halo_tile_width = 8;
constexpr int halo_warps = 2 * warpgroup_warps + 3;
constexpr int tap_bytes = block_filters * box_row_bytes;

struct HaloParams {
  TensorMap image, weights;
  FilterAxis z, y, x;
  IndexSpace<4> tiles;  ///< Images, planes, tiles down and tiles across.
  FastDivmod blocks;    ///< Of filters.
  GroupParams groups;
  unsigned items, height, width, channels;
  unsigned halo_width, halo_bytes, stage_bytes, weight_stages;
  bool weights_are_constant, backward;
};

/// The queries of a wider head would leave no registers for its output.
constexpr int widest_held_head = 128;

/// Q, K or V: three leading axes, and then rows and columns.
struct AttentionOperand {
  TensorMap map;
  unsigned varies[3];  ///< 0 along an axis that it is broadcast over.
};

template <class Result = void, class Bias = void>
struct AttentionParams {
  AttentionOperand q, k, v;
  IndexSpace<4> tiles;
  Operand<Result, 5> out;
  Operand<const Bias, 5> bias;
  Operand<const int, 5> spans;  ///< See Attention in graph/ops.h.
  const int64_t* count;         ///< Of the keys, if there may be fewer than `capacity`.
  unsigned queries, capacity, stages;
  unsigned section_heads;  ///< Whose keys and values fit in the L2 cache together.
  float scale;
};

/// What the second kernel of attention_gradient.cuh needs to know of a query. With a bias, whose shift may be so large
/// that it would absorb the logarithm of the sum, that stays apart.
template <bool HasBias>
struct alignas(8) QueryStatistics {
  float shift, overlap;  ///< The second is the product of the result and its gradient.
};
template <>
struct alignas(16) QueryStatistics<true> {
  float shift, overlap, factor;
};

/// A kernel keeps the rows of two operands, and streams those of two others past them.
template <class T = void, class Bias = void>
struct AttentionGradientParams {
  AttentionOperand kept[2], streamed[2];
  IndexSpace<4> tiles;
  Operand<T, 5> out[2];  ///< Null if it is not wanted.
  Operand<const T, 5> result, result_gradient;
  Operand<const Bias, 5> bias;
  unsigned queries, keys, padded_queries, stages;
  float scale;
};

/// See weight_gradient.cuh. A box is 64 pixels of 64 channels, and the image has one for each tap.
constexpr int pixel_box_bytes = box_columns * box_row_bytes;

template <class T = void>
struct WeightGradientParams {
  TensorMap gradient, image;
  FastDivmod width, height, depth;  ///< Of the convolution's result.
  FastDivmod tap_boxes, filter_width, filter_height;
  FilterAxis z, y, x;
  IndexSpace<3> tiles;  ///< Splits, tiles of filters, and tiles of the image's boxes.
  Operand<T, 1> out;
  unsigned is_im2col, filters, channels, boxes, k_tiles, splits, stages;
};

/// See attention_epilogue.cuh. Strides are over sequences, heads, queries and the last axis.
template <class T = void, class Bias = void, class Mask = void>
struct AttentionEpilogueParams {
  Operand<T, 4> out;
  Operand<const Mask, 4> mask;
  const Bias* bias;
  const int64_t* count;
  unsigned m, width;  ///< The tokens of a sequence, and the columns of each projection.
  float scale;
};

}  // namespace rabbet::detail::cuda
