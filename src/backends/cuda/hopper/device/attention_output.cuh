#pragma once

#include "backends/cuda/codegen/device/softmax.cuh"
#include "backends/cuda/codegen/device/wgmma.cuh"

/// Stores a lane's part of one head's output: the rows `row` and `row + 8`, of `rows`.
template <u32 Size, class T, bool ZeroForNan>
RABBET_INLINE void store_head(const f32* output, const OnlineSoftmax<T, ZeroForNan>& softmax, T* head, Index stride,
                              u32 row, u32 rows) {
  UNROLL for (u32 half = 0; half < 2; ++half, row += 8) {
    const auto norm = softmax.norm(half);
    UNROLL for (u32 first = 0; first < Size; first += 16) {
      const f32* acc = output + first / 2 + 2 * half;
      const u32 low = cvt_rn_x2<T>(norm(acc[0]), norm(acc[1])), high = cvt_rn_x2<T>(norm(acc[4]), norm(acc[5]));
      const Array<u32, 2> four = made_adjacent(low, high);
      const u32 column = first + adjacent_column();
      if (row < rows && (Size % 16 == 0 || column < Size))
        store_vector(reinterpret_cast<u32*>(head + row * stride + column), four);
    }
  }
}
