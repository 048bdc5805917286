// A matrix product with so few rows that reading the weights is all its cost.
//
// A block takes a few columns, and its warps divide the inner axis. Both operands go from memory straight into
// fragments, 16 bytes a lane: the order of the terms does not matter, as long as the two agree on it. The first
// weights, and often all, are in registers before the previous kernel ends. The warps' sums are added in a fixed order.
#pragma once

#include "backends/cuda/codegen/device/warp_mma.cuh"
#include "backends/cuda/few_rows/device/sizes.h"

/// A warp takes `Tiles` times 8 columns of `Rows` rows, 8 or 16, and has `Depth` times 32 terms in flight.
template <class T, class Bias, class Result, bool HasResidual, int Rows, int Tiles, int Depth>
struct FewRows {
  Operand<const T, 1> left;     ///< By row.
  Operand<const T, 1> weights;  ///< By column.
  Operand<Result, 2> result;
  const Bias* bias;
  Operand<const T, 1> residual;
  alignas(8) int rows, columns, terms;

  template <class Finish>
  RABBET_INLINE void operator()(Finish finish) const {
    const int column = blockIdx.x * block_columns + threadIdx.x % block_columns;
    const int first_row = blockIdx.y * Rows;
    const int end_row = column < columns ? min(rows, first_row + Rows) : 0;
    const auto load_residual = [&](int row) {
      return HasResidual && row < end_row ? load_vector<1>(residual.address({row}) + column) : Pack<T, 1>{};
    };

    int first = warp_index() * warp_terms;
    Vectors<Tiles> right = load<Tiles>(weights, blockIdx.x * block_columns, columns, first);
    f32 offset = 0;
    if constexpr (!is_same<Bias, void>) offset = widen(bias[min(column, columns - 1)]);
    await_previous_kernel();

    int row = first_row + threadIdx.x / block_columns;
    Pack<T, 1> addend = load_residual(row);
    Fragment sums[Tiles] = {};
    NO_UNROLL while (true) {
      const Vectors<Rows / 8> terms_of_rows = load<Rows / 8>(left, first_row, rows, first);
      __syncwarp();  // or ptxas saves registers by waiting for one load at a time
      accumulate(sums, terms_of_rows, right);
      first += blockDim.x / warp_size * warp_terms;
      if (first >= terms) break;
      right = load<Tiles>(weights, blockIdx.x * block_columns, columns, first);
    }
    publish(sums);
    __syncthreads();

    NO_UNROLL while (row < end_row) {
      *result.address({row, column}) = finish({total(row - first_row) + offset}, row, column, addend)[0];
      row += blockDim.x / block_columns;
      addend = load_residual(row);
    }
  }

 private:
  static constexpr int block_columns = 8 * Tiles;
  static constexpr int warp_terms = step_terms * Depth;

  /// Each quad of lanes holds one line, a row or a column, of each of `Count` eights.
  template <int Count>
  using Vectors = Pack<Pack<Pack<u32, 4>, Depth>, Count>;

  /// What lies outside the matrix is zero.
  template <int Count>
  RABBET_INLINE Vectors<Count> load(const Operand<const T, 1>& from, int first_line, int lines, int first_term) const {
    Vectors<Count> vectors{};
    const int term = first_term + threadIdx.x % 4 * 8;
    UNROLL for (int i = 0; i < Count; ++i) {
      const int line = first_line + 8 * i + lane_index() / 4;
      const u32* pairs = reinterpret_cast<const u32*>(from.address({min(line, lines - 1)}) + term);
      UNROLL for (int step = 0; step < Depth; ++step) {
        if (line < lines && term + step_terms * step < terms)
          vectors[i][step] = load_vector<4>(pairs + step_terms / 2 * step);
      }
    }
    return vectors;
  }

  RABBET_INLINE static void accumulate(Fragment (&sums)[Tiles], const Vectors<Rows / 8>& a, const Vectors<Tiles>& b) {
    UNROLL for (int step = 0; step < Depth; ++step) {
      const Pack<u32, 4> upper = a[0][step], lower = Rows > 8 ? a[Rows / 8 - 1][step] : Pack<u32, 4>{};
      UNROLL for (int i = 0; i < 4; i += 2) {
        UNROLL for (int tile = 0; tile < Tiles; ++tile) {
          multiply<T>(sums[tile], {upper[i], lower[i], upper[i + 1], lower[i + 1]}, b[tile][step][i],
                      b[tile][step][i + 1]);
        }
      }
    }
  }

  /// A warp's sums for one row.
  RABBET_INLINE static f32* partials(int warp, int row) {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<f32*>(shared) + (warp * Rows + row) * block_columns;
  }

  RABBET_INLINE static void publish(const Fragment (&sums)[Tiles]) {
    UNROLL for (int half = 0; half < Rows / 8; ++half) {
      f32* own = partials(warp_index(), 8 * half + lane_index() / 4) + threadIdx.x % 4 * 2;
      UNROLL for (int tile = 0; tile < Tiles; ++tile) {
        store_vector(own + 8 * tile, Pack<f32, 2>{sums[tile][2 * half], sums[tile][2 * half + 1]});
      }
    }
  }

  RABBET_INLINE static f32 total(int row) {
    f32 sum = 0;
    UNROLL for (int warp = 0; warp < few_rows_most_warps; ++warp) {
      sum += warp * warp_size < blockDim.x ? partials(warp, row)[threadIdx.x % block_columns] : 0;
    }
    return sum;
  }
};
