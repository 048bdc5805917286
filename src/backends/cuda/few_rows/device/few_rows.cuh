// A GEMM with so small an M that reading the weights, B, is all its cost.
//
// A block takes a few columns, and its warps split K. Both operands go from memory straight into fragments, 16 bytes a
// lane: the order along K does not matter, as long as the two agree on it. The first weights, and often all, are in
// registers before the previous kernel ends. The warps' accumulators are added in a fixed order.
#pragma once

#include "backends/cuda/few_rows/device/packed.cuh"

/// A warp takes `Tiles` times 8 columns of `Rows` rows, 8 or 16, and has `KTiles` K tiles in flight.
/// `Format` is that of packed weights, or void.
template <class T, class Format, class Bias, class Result, bool HasResidual, int Rows, int Tiles, int KTiles>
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
    auto b = load_weights(first);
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
      b = load_weights(first);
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
  using Vectors = Array<Array<Array<u32, 2 * sizeof(T)>, KTiles>, Count>;

  /// What lies outside the matrix is zero.
  template <int Count, class Matrix>
  RABBET_INLINE Vectors<Count> load(const Matrix& from, int first_line, int lines, int first_k) const {
    Vectors<Count> vectors{};
    const int k = first_k + threadIdx.x % 4 * 8;
    UNROLL for (int i = 0; i < Count; ++i) {
      const int line = first_line + 8 * i + lane_index() / 4;
      const u32* words = reinterpret_cast<const u32*>(from.data + min(line, lines - 1) * from.stride(0) + k);
      UNROLL for (int step = 0; step < KTiles; ++step) {
        if (line < lines && k + k_tile * step < params.k)
          vectors[i][step] = load_vector<2 * sizeof(T)>(words + k_tile * sizeof(T) / 4 * step);
      }
    }
    return vectors;
  }

  RABBET_INLINE auto load_weights(int first_k) const {
    if constexpr (is_same<Format, void>) {
      return load<Tiles>(params.b, blockIdx.x * block_columns, params.n, first_k);
    } else {
      // Tiles past the end repeat the last.
      constexpr int count = KTiles / Format::k_tiles;
      const int all_steps = (params.k - 1) / Format::step_k + 1;
      Array<Array<typename Format::template Step<2>, count>, Tiles> steps{};
      UNROLL for (int tile = 0; tile < Tiles; ++tile) {
        const int first = min(int(blockIdx.x) * Tiles + tile, (params.n - 1) / 8) * all_steps;
        UNROLL for (int i = 0; i < count; ++i) {
          if (const int step = first_k / Format::step_k + i; step < all_steps)
            steps[tile][i] = Format::template load<2>(params.packed, first + step, threadIdx.x % 4 * 2);
        }
      }
      return steps;
    }
  }

  template <class Steps>
  RABBET_INLINE static void accumulate(Fragment (&acc)[Tiles], const Vectors<Rows / 8>& a, const Steps& b) {
    UNROLL for (int index = 0; index < KTiles; ++index) {
      const auto upper = Format::split(bits_as<Array<T, 8>>(a[0][index]));
      const auto lower = Rows > 8 ? Format::split(bits_as<Array<T, 8>>(a[Rows / 8 - 1][index])) : decltype(upper){};
      UNROLL for (int tile = 0; tile < Tiles; ++tile) {
        const auto& step = b[tile][index / Format::k_tiles];
        const Array<u32, 4> pairs = step.pairs(index % Format::k_tiles);
        UNROLL for (int block = 0; block < Format::tile_blocks; ++block) {
          const auto own = [&](u32 pair) { return Format::within(block, pair); };
          Fragment sums{};
          UNROLL for (int term = Format::terms - 1; term >= 0; --term) {
            UNROLL for (int i = 0; i < 4; i += 2) {
              mma_m16n8k16<typename Format::Half>(
                  sums, {own(upper[term][i]), own(lower[term][i]), own(upper[term][i + 1]), own(lower[term][i + 1])},
                  pairs[i], pairs[i + 1]);
            }
          }
          UNROLL for (int i = 0; i < Rows / 4; ++i) acc[tile][i] =
              fmaf(sums[i], step.scale(index % Format::k_tiles, block, i % 2), acc[tile][i]);
        }
      }
    }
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
