#pragma once

#include "backends/cuda/codegen/device/softmax.cuh"
#include "backends/cuda/codegen/device/wgmma.cuh"

/// Stores a lane's part of one head's output: the rows `row` and `row + 8`, of `rows`. `finish` may quantise it.
template <u32 Size, class T, bool ZeroForNan, class Result, class Finish>
RABBET_INLINE void store_head(const f32* output, const OnlineSoftmax<T, ZeroForNan>& softmax, Result* head,
                              Index stride, u32 row, u32 rows, Finish finish) {
  UNROLL for (u32 half = 0; half < 2; ++half, row += 8) {
    const auto norm = softmax.norm(half);
    UNROLL for (u32 first = 0; first < Size; first += 16) {
      const f32* acc = output + first / 2 + 2 * half;
      const u32 low = cvt_rn_x2<T>(norm(acc[0]), norm(acc[1])), high = cvt_rn_x2<T>(norm(acc[4]), norm(acc[5]));
      const Array<Result, 4> four = finish(bits_as<Array<T, 4>>(made_adjacent(low, high)), 0);
      const u32 column = first + adjacent_column();
      if (row < rows && (Size % 16 == 0 || column < Size)) store_vector(head + row * stride + column, four);
    }
  }
}
