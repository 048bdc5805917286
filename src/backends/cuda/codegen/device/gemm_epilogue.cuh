// A GEMM's bias, residual and stores, around `Op`: the fused elementwise work that codegen/epilogue.cpp generates.
#pragma once

#include "backends/cuda/codegen/device/gemm_params.h"
#include "backends/cuda/codegen/device/mma_sync.cuh"

/// `T` is the residual's type, and `Bias` is void if there is none.
/// If the operation `Loads` anything else, it is asked only about places that exist. With `WholeTiles`, all columns do.
template <class Accumulator, class T, class Result, class Bias, bool HasResidual, bool Loads, bool WholeTiles,
          StoreMode Mode>
struct GemmEpilogue : EpilogueParams<T, Result, Bias> {
  using Params = EpilogueParams<T, Result, Bias>;
  using Params::result, Params::bias, Params::m, Params::n;
  using Sum = Accumulator;
  using Residual = T;
  static constexpr bool has_residual = HasResidual;
  static constexpr StoreMode mode = Mode;

  RABBET_INLINE bool holds(TileCoord at) const { return at.row < m && at.column < n; }
  RABBET_INLINE Index flat_row(TileCoord at) const { return at.batch * m + at.row; }

  RABBET_INLINE f32 bias_at(u32 column) const {
    if constexpr (is_same<Bias, void>)
      return 0;
    else
      return to_compute(bias[min(column, n - 1)]);
  }

  /// Four columns as they are stored, so that nothing waits for them yet. Adding -0 changes nothing.
  RABBET_INLINE auto bias_vector(u32 column) const {
    if constexpr (is_same<Bias, void>)
      return Array<Sum, 4>{-Sum(), -Sum(), -Sum(), -Sum()};
    else if constexpr (Mode == StoreMode::scalar)
      return load_elements<Access::strided, 4>(bias + column, 1, int(n - column));
    else
      return load_vector<4>(bias + min(column, n - 4));
  }

  /// Starting the accumulators at the bias takes its load off the epilogue's critical path. Columns past the end repeat
  /// the last, since a test for each would keep the loads from going out together.
  template <int Values, int MTiles>
  RABBET_INLINE void init(Array<Array<Sum, Values>, MTiles>& acc, u32 first_column, bool at_bias = true) const {
    acc = {};
    if constexpr (!is_same<Bias, void>) {
      if (!at_bias) return;
      UNROLL for (int i = 0; i < Values; i += 4) {
        const u32 column = first_column + 2 * i + lane_index() % 4 * 2, last = n - 1;
        const auto pair = Mode == StoreMode::scalar
                              ? Array<Bias, 2>{bias[min(column, last)], bias[min(column + 1, last)]}
                              : load_vector<2>(bias + min(column, last - 1));
        UNROLL for (int k = 0; k < 4 * MTiles; ++k) acc[k / 4][i + k % 4] = to_compute(pair[k % 2]);
      }
    }
  }

  template <int N, class Op>
  RABBET_INLINE Array<Result, N> apply(Op op, const Array<Sum, N>& acc, TileCoord at,
                                       const Array<T, N>& residual) const {
    if (Loads) at.row = min(at.row, m - 1);
    if (Loads && !WholeTiles) at.column = min(at.column, n - N);
    return op(acc, flat_row(at), at.column, residual);
  }

  RABBET_INLINE const T* residual_address(TileCoord at) const {
    return Params::residual.data + flat_row(at) * Params::residual.stride(0) + at.column;
  }

  /// Straight from memory. Places that do not exist give anything.
  template <int N>
  RABBET_INLINE Array<T, N> residual_at(TileCoord at) const {
    if (!HasResidual || !holds(at)) return {};
    return load_vector<N>(residual_address(at));
  }

  template <int N>
  RABBET_INLINE void store(TileCoord at, const Array<Result, N>& values) const {
    if (Mode == StoreMode::none || !holds(at)) return;
    Result* to = result.data + flat_row(at) * result.stride(0) + at.column;
    if constexpr (Mode == StoreMode::scalar)
      store_elements<Access::strided>(to, 1, n - at.column, values);
    else
      store_vector(to, values);
  }

  template <int N, class Bits>
  RABBET_INLINE void store_bits(TileCoord at, const Bits& bits) const {
    store(at, bits_as<Array<Result, N>>(bits));
  }
};
