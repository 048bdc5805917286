#pragma once

#include "backends/cuda/codegen/device/params.h"

namespace rabbet::detail::cuda {

/// The geometry along y or x.
struct StemAxis {
  int image, convolved, result;
  int stride, dilation, padding, pool_stride, pool_padding;

  /// Where the window of a position in the result begins.
  constexpr int in_convolved(int position) const { return position * pool_stride - pool_padding; }
  constexpr int in_image(int position) const { return in_convolved(position) * stride - padding; }
};

template <class Sample = void, class Bias = void, class Result = void>
struct StemParams {
  Operand<const Sample, 4> image;  ///< By image, y, x and channel, as is the result.
  Operand<Result, 4> result;
  const void* filters;  ///< By channel and tap.
  const Bias* bias;
  StemAxis y, x;
  int channels;
};

/// A tile's sizes along y or x.
struct TileAxis {
  FastDivmod result, convolved, patch;
};

template <class Stem = StemParams<>>
struct TilesParams {
  Stem stem;
  IndexSpace<3> tiles;  ///< By image, y and x.
  TileAxis height, width;
  int patch_pitch, patch_bytes;
};

template <class Stem = StemParams<>>
struct StripsParams {
  Stem stem;
  IndexSpace<3> rows;  ///< Pooled ones, by image, strip and y.
  int rows_a_block;
};

}  // namespace rabbet::detail::cuda
