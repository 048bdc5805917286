// Convolutions with groups, as block-diagonal GEMMs: a block of filters reads only the channels of its own groups.
#pragma once

#include "backends/cuda/codegen/device/implicit_gemm.cuh"
#include "backends/cuda/codegen/device/tma.cuh"
#include "backends/cuda/hopper/device/params.h"

/// Of the span that the block from this filter on reads. TMA needs it to be a multiple of 8.
RABBET_INLINE u32 first_channel(const GroupParams& groups, u32 filter) {
  return groups.filters.divide(filter) * groups.channels & ~7u;
}

/// Where a filter's own channels start within its block's span.
RABBET_INLINE u32 first_in_span(const GroupParams& groups, u32 filter) {
  return groups.filters.divide(filter) * groups.channels -
         first_channel(groups, filter / block_filters * block_filters);
}

/// From [filters, taps, channels] to [filters, taps, span], with a thread for each element.
RABBET_INLINE void spread_weights(const GroupParams& groups, u16* to, u32 taps, u32 count) {
  const u32 own = blockIdx.x * blockDim.x + threadIdx.x, row = own / groups.span;
  const u32 channel = own % groups.span - first_in_span(groups, row / taps);
  if (own < count)
    to[own] = channel < groups.channels ? static_cast<const u16*>(groups.weights)[row * groups.channels + channel] : 0;
}

/// A NaN or an infinity in one group, times a zero, would show in its neighbours.
/// This gives one result from its own group alone. `at` is the result's pixel.
template <class T>
RABBET_INLINE f32 plain_sum(const GroupParams& groups, FilterAxis z, FilterAxis y, FilterAxis x, Im2colCoord at,
                            u32 filter) {
  const u32 taps = z.taps * y.taps * x.taps;
  const T* weights =
      static_cast<const T*>(groups.weights) + filter * taps * groups.span + first_in_span(groups, filter);
  const T* const image = static_cast<const T*>(groups.image) + groups.filters.divide(filter) * groups.channels;
  const auto source = [](const FilterAxis& axis, int place, u32 tap) {
    return place * axis.stride + tap % axis.taps * axis.dilation - axis.padding;
  };
  f32 sum = 0;
  NO_UNROLL for (u32 tap = 0; tap < taps && !is_nan(sum); ++tap, weights += groups.span) {
    const u32 plane = source(z, at.z, tap / x.taps / y.taps), row = source(y, at.y, tap / x.taps),
              column = source(x, at.x, tap);
    if (plane >= groups.depth || row >= groups.height || column >= groups.width) continue;
    const T* const pixel =
        image + (((at.image * groups.depth + plane) * groups.height + row) * groups.width + column) * groups.pitch;
    NO_UNROLL for (u32 i = 0; i < groups.channels; ++i) sum += to_compute(pixel[i]) * to_compute(weights[i]);
  }
  return sum;
}
