// A CTA computes one tile. Its sums leave in units of 8 rows by 16 columns, four a lane. In sliced-K they meet in
// shared memory first, and are added in the order of the slices, which gives the same bits every time.
#pragma once

#include "backends/cuda/ampere/device/mainloop.cuh"
#include "backends/cuda/codegen/device/gemm_epilogue.cuh"

template <class Config>
struct Units {
  using S = Sum<typename Config::T>;
  static constexpr u32 across = Config::warp_n / 16, of_warp = Config::warp_m / 8 * across;
  /// The warps that have the same warp tile deal its units among them.
  static constexpr u32 rounds = (of_warp + Config::slices - 1) / Config::slices;

  RABBET_INLINE static u32 in_round(u32 round, u32 warp) {
    return Config::slices == 1 ? round : round * Config::slices + warp / Config::slice_warps;
  }

  RABBET_INLINE static Array<S, 4> share_of(const typename Config::Tile& acc, u32 unit) {
    const u32 half = unit / across % 2 * 2;
    const auto* pair = &acc[unit / across / 2][unit % across * 2];
    return {pair[0][half], pair[0][half + 1], pair[1][half], pair[1][half + 1]};
  }

  /// Of a lane's four adjacent columns. A unit that does not exist lies outside any tensor.
  RABBET_INLINE static TileCoord place(u32 round, u32 warp, TileCoord tile) {
    const u32 unit = in_round(round, warp),
              row = tile.row + Config::first_row(warp) + unit / across * 8 + lane_index() / 4;
    return {tile.batch, unit < of_warp ? row : ~0u,
            tile.column + Config::first_column(warp) + unit % across * 16 + adjacent_column()};
  }

  RABBET_INLINE static Array<S, 4 * rounds> totals(const typename Config::Tile& acc, u32 warp, S* shared) {
    const auto partial = [&](u32 slice, u32 unit) {
      return shared + ((slice * Config::slice_warps + warp % Config::slice_warps) * of_warp + unit) * unit_elements +
             4 * lane_index();
    };
    if constexpr (Config::slices > 1) {
      __syncthreads();  // the stages are free
      UNROLL for (u32 unit = 0; unit < of_warp; ++unit)
          store_vector(partial(warp / Config::slice_warps, unit), share_of(acc, unit));
      __syncthreads();
    }
    Array<Array<S, 4>, rounds> all;
    UNROLL for (u32 round = 0; round < rounds; ++round) {
      Array<S, 4> sums = Config::slices == 1 ? share_of(acc, round) : Array<S, 4>{};
      UNROLL for (u32 slice = 0; Config::slices > 1 && slice < Config::slices; ++slice) {
        const Array<S, 4> part = load_vector<4>(partial(slice, min(in_round(round, warp), of_warp - 1)));
        UNROLL for (int i = 0; i < 4; ++i) sums[i] += part[i];
      }
      all[round] = made_adjacent(sums);
    }
    return bits_as<Array<S, 4 * rounds>>(all);
  }
};

/// The sum of `Count` GEMMs, such as a residual block's last convolution and its shortcut.
template <class Config, int Count, class Epilogue, class Op>
RABBET_INLINE void multistage_gemm(const TileParams& params, const GemmSource (&sources)[Count],
                                   const Epilogue& epilogue, Op op) {
  using Unit = Units<Config>;
  extern __shared__ __align__(box_alignment) char shared[];
  // Columns vary fastest, so that CTAs which read the same rows run together.
  const u32 index = params.backward ? gridDim.x - 1 - blockIdx.x : blockIdx.x, warp = uniform(warp_index());
  const u32 line = params.tiles_n.divide(index), batch = params.tiles_m.divide(line);
  const TileCoord tile{batch, (line - batch * u32(params.tiles_m.value)) * Config::m,
                       (index - line * u32(params.tiles_n.value)) * Config::n};

  // The epilogue loads for some units at once. Small tiles are bound by latency, and do so during the mainloop.
  constexpr u32 batched = Unit::rounds < 8 ? Unit::rounds : 8;
  constexpr bool loads_early = Unit::rounds <= 8;
  Array<Array<typename Epilogue::Residual, 4>, batched> residuals;
  Array<decltype(epilogue.bias_vector(0)), batched> biases;
  const auto load_addends = [&](u32 first) {
    UNROLL for (u32 i = 0; i < batched; ++i) {
      const TileCoord at = Unit::place(first + i, warp, tile);
      residuals[i] = epilogue.template residual_at<4>(at);
      biases[i] = epilogue.bias_vector(at.column);
    }
  };

  typename Config::Tile acc{};
  UNROLL for (int i = 0; i < Count; ++i) {
    if (i > 0) __syncthreads();
    mma_mainloop<Config>(acc, sources[i], tile, epilogue.m, epilogue.n, __cvta_generic_to_shared(shared), [&] {
      if (loads_early && i == 0) load_addends(0);
    });
  }
  auto totals = Unit::totals(acc, warp, reinterpret_cast<typename Unit::S*>(shared));
  if constexpr (Config::splits_f32) {
    UNROLL for (f32& value : totals.elements) value *= split_unscale;
    redo_unless_finite(totals, [&](u32 i) {
      TileCoord at = Unit::place(i / 4, warp, tile);
      at.column += i % 4;
      f32 sum = 0;
      UNROLL for (const GemmSource& source : sources) sum =
          plain_product(source, at, 0, epilogue.holds(at) ? source.k : 0, sum);
      return sum;
    });
  }
  UNROLL for (u32 round = 0; round < Unit::rounds; ++round) {
    if (!loads_early && round % batched == 0) load_addends(round);
    const TileCoord at = Unit::place(round, warp, tile);
    Array<typename Unit::S, 4> sums;
    UNROLL for (int i = 0; i < 4; ++i) sums[i] = totals[4 * round + i] + to_compute(biases[round % batched][i]);
    epilogue.store(at, epilogue.apply(op, sums, at, residuals[round % batched]));
  }
}
