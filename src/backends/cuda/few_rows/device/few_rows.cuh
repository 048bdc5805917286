// A GEMM with so small an M that reading the weights, B, is all its cost.
//
// A block takes a few columns, and its warps split K. Both operands go from memory straight into fragments, 16 bytes a
// lane: the order along K does not matter, as long as the two agree on it. The first weights, and often all, are in
// registers before the previous kernel ends. The warps' accumulators are added in a fixed order.
#pragma once

#include "backends/cuda/codegen/device/mma_sync.cuh"
#include "backends/cuda/few_rows/device/params.h"

/// A warp takes `Tiles` times 8 columns of `Rows` rows, 8 or 16, and has `KTiles` K tiles in flight.
template <class T, class Bias, class Result, bool HasResidual, int Rows, int Tiles, int KTiles>
struct FewRows {
  FewRowsParams<T, Bias, Result> params;

  template <class Epilogue>
  RABBET_INLINE void operator()(Epilogue epilogue) const {
    const int column = blockIdx.x * block_columns + threadIdx.x % block_columns;
    const int first_row = blockIdx.y * Rows;
    const int end_row = column < params.n ? min(params.m, first_row + Rows) : 0;
    const auto load_residual = [&](int row) {
      return HasResidual && row < end_row ? load_vector<1>(params.residual.address({row}) + column) : Array<T, 1>{};
    };

    int first = warp_index() * warp_k;
    Vectors<Tiles> b = load<Tiles>(params.b, blockIdx.x * block_columns, params.n, first);
    f32 offset = 0;
    if constexpr (!is_same<Bias, void>) offset = to_compute(params.bias[min(column, params.n - 1)]);
    griddepcontrol_wait();

    int row = first_row + threadIdx.x / block_columns;
    Array<T, 1> addend = load_residual(row);
    Fragment acc[Tiles] = {};
    NO_UNROLL while (true) {
      const Vectors<Rows / 8> a = load<Rows / 8>(params.a, first_row, params.m, first);
      __syncwarp();  // or ptxas saves registers by waiting for one load at a time
      accumulate(acc, a, b);
      first += blockDim.x / warp_size * warp_k;
      if (first >= params.k) break;
      b = load<Tiles>(params.b, blockIdx.x * block_columns, params.n, first);
    }
    publish(acc);
    __syncthreads();

    NO_UNROLL while (row < end_row) {
      *params.result.address({row, column}) = epilogue({total(row - first_row) + offset}, row, column, addend)[0];
      row += blockDim.x / block_columns;
      addend = load_residual(row);
    }
  }

 private:
  static constexpr int block_columns = 8 * Tiles;
  static constexpr int warp_k = k_tile * KTiles;

  /// Each quad of lanes holds one line, a row or a column, of each of `Count` eights.
  template <int Count>
  using Vectors = Array<Array<Array<u32, 4>, KTiles>, Count>;

  /// What lies outside the matrix is zero.
  template <int Count, class Matrix>
  RABBET_INLINE Vectors<Count> load(const Matrix& from, int first_line, int lines, int first_k) const {
    Vectors<Count> vectors{};
    const int k = first_k + threadIdx.x % 4 * 8;
    UNROLL for (int i = 0; i < Count; ++i) {
      const int line = first_line + 8 * i + lane_index() / 4;
      const u32* pairs = reinterpret_cast<const u32*>(from.data + min(line, lines - 1) * from.stride(0) + k);
      UNROLL for (int step = 0; step < KTiles; ++step) {
        if (line < lines && k + k_tile * step < params.k) vectors[i][step] = load_vector<4>(pairs + k_tile / 2 * step);
      }
    }
    return vectors;
  }

  RABBET_INLINE static void accumulate(Fragment (&acc)[Tiles], const Vectors<Rows / 8>& a, const Vectors<Tiles>& b) {
    UNROLL for (int step = 0; step < KTiles; ++step) {
      const Array<u32, 4> upper = a[0][step], lower = Rows > 8 ? a[Rows / 8 - 1][step] : Array<u32, 4>{};
      UNROLL for (int i = 0; i < 4; i += 2) {
        UNROLL for (int tile = 0; tile < Tiles; ++tile) {
          mma_m16n8k16<T>(acc[tile], {upper[i], lower[i], upper[i + 1], lower[i + 1]}, b[tile][step][i],
                          b[tile][step][i + 1]);
        }
      }
    }
  }

  /// A warp's accumulators for one row.
  RABBET_INLINE static f32* partials(int warp, int row) {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<f32*>(shared) + (warp * Rows + row) * block_columns;
  }

  RABBET_INLINE static void publish(const Fragment (&acc)[Tiles]) {
    UNROLL for (int half = 0; half < Rows / 8; ++half) {
      f32* own = partials(warp_index(), 8 * half + lane_index() / 4) + threadIdx.x % 4 * 2;
      UNROLL for (int tile = 0; tile < Tiles; ++tile) {
        store_vector(own + 8 * tile, Array<f32, 2>{acc[tile][2 * half], acc[tile][2 * half + 1]});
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
