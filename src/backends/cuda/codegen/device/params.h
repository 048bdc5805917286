// What kernel parameters are made of. NVRTC and the host compiler both read each params.h, so they agree on every
// layout. The host leaves element types void, and sets members by name: see codegen/writer.h.
#pragma once

#ifdef __CUDACC__
#include "backends/cuda/codegen/device/base.cuh"
using int64_t = i64;
#else
#include <cstdint>

#include "backends/cuda/runtime/device/sizes.h"
#endif

namespace rabbet::detail::cuda {

/// Divides by multiplying (Granlund and Montgomery), for dividends below 2^31.
struct FastDivmod {
  int64_t value;
  unsigned multiplier, shift;

#ifdef __CUDACC__
  RABBET_INLINE Index divide(Index n) const {
    return sizeof(Index) == 4 ? Index((__umulhi(n, multiplier) + u32(n)) >> shift) : Index(u64(n) / u64(value));
  }
#endif
};

/// Positions, counted row-major.
template <int Rank>
struct IndexSpace {
  FastDivmod sizes[Rank];
  int64_t count;

#ifdef __CUDACC__
  RABBET_INLINE Coords<Rank> coords(Index position) const {
    Coords<Rank> at;
    UNROLL for (int axis = Rank - 1; axis > 0; --axis) {
      const Index outer = sizes[axis].divide(position);
      at[axis] = position - outer * Index(sizes[axis].value);
      position = outer;
    }
    at[0] = position;
    return at;
  }
#endif
};

template <class T, int Rank>
struct Operand {
  T* data;
  int64_t strides[Rank];

#ifdef __CUDACC__
  RABBET_INLINE Index stride(int axis) const { return Index(strides[axis]); }

  /// For coordinates that cover the axes from `First` on.
  template <int First = 0, int N>
  RABBET_INLINE Index offset(const Coords<N>& at) const {
    Index sum = 0;
    UNROLL for (int axis = 0; axis < N; ++axis) sum += at[axis] * stride(First + axis);
    return sum;
  }

  RABBET_INLINE T* address(const Coords<Rank>& at) const { return data + offset(at); }
#endif
};

/// A convolution without tensor cores. Strides are over images, rows, columns and channels.
template <class T = void, class Result = void>
struct PlanarConvParams {
  Operand<const T, 4> input;
  const T* weights;
  Operand<Result, 4> result;
  int64_t height, width, result_height, result_width, rows_before, columns_before, filters;
  IndexSpace<4> blocks;  ///< Images, tiles down, tiles across, and tiles of filters.
  int64_t block_rows;
  bool backward;
};

}  // namespace rabbet::detail::cuda
