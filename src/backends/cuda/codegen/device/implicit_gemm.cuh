// Where the elements of an implicit GEMM's A lie, for kernels that work out their own addresses.
#pragma once

#include "backends/cuda/codegen/device/gemm_params.h"
#include "backends/cuda/codegen/device/mma_sync.cuh"

/// A place in an image, or a step within it, and its offset in elements.
struct Pixel {
  u32 z, y, x, offset;
};

/// Where the filter's first tap lies for a row. `Rank` is the convolution's, or 0 for a matrix.
template <int Rank>
RABBET_INLINE Pixel corner_of(const GemmSource& source, TileCoord at) {
  const u32 first = at.batch * source.a_batch_stride + source.group_filters.divide(at.column) * source.channels;
  if (Rank == 0) return {0, 0, at.row, first + at.row * source.pitch};
  const u32 line = source.width.divide(at.row), plane = source.height.divide(line);
  const u32 image = Rank == 3 ? source.depth.divide(plane) : plane;
  const auto along = [](const FilterAxis& axis, u32 place) { return place * axis.stride - axis.padding; };
  const u32 z = Rank == 3 ? along(source.z, plane - image * u32(source.depth.value)) : 0;
  const u32 y = along(source.y, line - plane * u32(source.height.value));
  const u32 x = along(source.x, at.row - line * u32(source.width.value));
  return {
      z, y, x,
      first + (((image * source.image_depth + z) * source.image_height + y) * source.image_width + x) * source.pitch};
}

/// From a corner to the element for `k`.
template <int Rank>
RABBET_INLINE Pixel step_to(const GemmSource& source, u32 k) {
  if (Rank == 0) return {0, 0, 0, k};
  const u32 tap = source.tap_k.divide(k), line = source.filter_width.divide(tap);
  const u32 plane = Rank == 3 ? source.filter_height.divide(line) : 0;
  const u32 z = plane * source.z.dilation, y = (line - plane * source.y.taps) * source.y.dilation;
  const u32 x = (tap - line * source.x.taps) * source.x.dilation;
  return {z, y, x,
          ((z * source.image_height + y) * source.image_width + x) * source.pitch + k - tap * u32(source.tap_k.value)};
}

template <int Rank>
RABBET_INLINE bool is_inside(const GemmSource& source, const Pixel& corner, const Pixel& step) {
  return (Rank < 3 || corner.z + step.z < source.image_depth) &&
         (Rank == 0 || corner.y + step.y < source.image_height) && corner.x + step.x < source.image_width;
}

/// Each accumulator that is not finite becomes `plain(its index)`. They take turns at the front, since registers cannot
/// be indexed.
template <int Values, class Plain>
RABBET_INLINE void redo_unless_finite(Array<f32, Values>& acc, Plain plain) {
  Array<f32, 4> probes{};
  UNROLL for (int i = 0; i < Values; ++i) probes[i % 4] = fmaf(acc[i], 0, probes[i % 4]);
  if (is_nan(probes[0] + probes[1] + probes[2] + probes[3])) {
    NO_UNROLL for (u32 turn = 0; turn < Values; ++turn) {
      const f32 value = is_nan(acc[0] * 0) ? plain(turn) : acc[0];
      UNROLL for (int i = 1; i < Values; ++i) acc[i - 1] = acc[i];
      acc[Values - 1] = value;
    }
  }
  __syncwarp();
}
