// Split-K GEMM for small problems: a cluster of `Splits` CTAs computes one output tile, and reduces it through
// distributed shared memory.
//
// Accumulators move in units of 8 rows by 16 columns, four a lane, which are dealt round the CTAs. Every CTA sends each
// unit to its owner, which adds them in the order of their ranks. That takes one hop, gives the same bits every time,
// and needs no barrier at the end: an owner cannot exit before all that is sent to it has arrived.
#pragma once

#include "backends/cuda/hopper/device/epilogue.cuh"
#include "backends/cuda/hopper/device/prologue.cuh"

template <class Config, u32 Splits>
struct Units {
  using Sums = Array<Sum<typename Config::T>, 4>;
  static constexpr u32 bytes = unit_bytes, of_warp = Config::n / 8, count = Config::warps * of_warp;
  static constexpr u32 of_cta = (count + Splits - 1) / Splits, rounds = (of_cta + Config::warps - 1) / Config::warps;

  /// The unit that a warp finishes in one of its rounds. From `count` on there is none.
  RABBET_INLINE static u32 in_round(u32 round, u32 warp, u32 rank) {
    return Splits == 1 ? warp * of_warp + round : (round * Config::warps + warp) * Splits + rank;
  }

  RABBET_INLINE static Sums share_of(const typename Config::Tile& acc, u32 i) {
    const auto* first = &acc[0][i / 2 * 8 + i % 2 * 2];
    return {first[0], first[1], first[4], first[5]};
  }

  /// Of a lane's four adjacent columns. A unit that does not exist lies outside any tensor.
  RABBET_INLINE static TileCoord place(u32 unit, TileCoord tile) {
    const u32 lane = lane_index(), i = unit % of_warp;
    const u32 row = tile.row + Config::first_row(unit / of_warp) + i % 2 * 8 + lane / 4;
    return {tile.batch, unit < count ? row : ~0u, tile.column + i / 2 * 16 + adjacent_column()};
  }
};

template <class Config, u32 Splits, int Count, class Epilogue, class Op, class Before = NoPrologue>
RABBET_INLINE void split_k_gemm(const MainloopParams<Count>& params, const Epilogue& epilogue, Op op,
                                Before prologue = {}) {
  using Unit = Units<Config, Splits>;
  static_assert(Config::m_tiles == 1 && !Config::ping_pong && !Config::multicast);
  const u32 warp = uniform(warp_index()), rank = blockIdx.x % Splits;
  const u32 begin = params.k_tiles * rank / Splits, end = params.k_tiles * (rank + 1) / Splits;
  const TileCoord tile = Config::tile_at(params, blockIdx.x / Splits);
  if (warp == Config::warps && elect_sync()) prefetch_tensormap(params.gemms[0].b);
  Pipeline<Config> pipeline(params.stages);
  const Mbarrier mbarrier = pipeline.spare(0, 0);
  pipeline.init_barriers(warp);
  fence_mbarrier_init<(Splits > 1)>();

  if (warp == Config::warps) {
    if (!elect_sync()) return;
    if (Splits > 1) mbarrier.arrive_expect_tx((Unit::count - rank + Splits - 1) / Splits * (Splits - 1) * Unit::bytes);
    return Producer<Config, Count>(params, pipeline, tile, begin, end).load(tile);
  }

  typename Config::Tile acc;
  epilogue.init(acc, tile.column, rank == 0);
  const auto partials = [&](u32 unit, u32 from) {
    return pipeline.buffers() + (unit / Splits * Splits + from) * Unit::bytes + lane_index() * 16;
  };
  // Addresses are worked out while the previous kernel runs.
  TileCoord places[Unit::rounds];
  UNROLL for (u32 round = 0; round < Unit::rounds; ++round) {
    places[round] = Unit::place(Unit::in_round(round, warp, rank), tile);
    if (Splits > 1) fence_operand(places[round].row), fence_operand(places[round].column);
  }
  Array<u32, Unit::of_warp> destinations, remote_barriers;
  UNROLL for (u32 i = 0; Splits > 1 && i < Unit::of_warp; ++i) {
    const u32 unit = warp * Unit::of_warp + i;
    fence_operand(destinations[i] = mapa(unit % Splits, partials(unit, rank)));
    fence_operand(remote_barriers[i] = mapa(unit % Splits, mbarrier.address));
  }
  griddepcontrol_wait();
  Array<typename Epilogue::Residual, 4> residuals[Unit::rounds];
  UNROLL for (u32 round = 0; round < Unit::rounds; ++round) residuals[round] =
      epilogue.template residual_at<4>(places[round]);
  const u32 row = tile.row + Config::first_row(warp);
  prologue.template warm<Config>(row, begin, end);
  prologue.mainloop(pipeline, acc, warp, {tile.batch, row, tile.column}, begin, end, [] {});

  if constexpr (Splits > 1) {
    UNROLL for (u32 i = 0; i < Unit::of_warp; ++i) {
      const u32 unit = warp * Unit::of_warp + i;
      if (unit % Splits == rank)
        store_vector(static_cast<typename Epilogue::Sum*>(__cvta_shared_to_generic(partials(unit, rank))),
                     Unit::share_of(acc, i));
      else
        st_async(destinations[i], {remote_barriers[i]}, bits_as<Array<f32, 4>>(Unit::share_of(acc, i)));
    }
    bar_sync<Config::warps>();  // for the CTA's own units, which take the short way
    mbarrier.template wait<true>(0);
  }
  UNROLL for (u32 round = 0; round < Unit::rounds; ++round) {
    const u32 unit = Unit::in_round(round, warp, rank);
    auto total = Splits == 1 ? Unit::share_of(acc, round) : typename Unit::Sums{};
    UNROLL for (u32 from = 0; Splits > 1 && from < Splits; ++from) {
      const auto partial = load_vector<4>(static_cast<typename Epilogue::Sum*>(
          __cvta_shared_to_generic(partials(unit < Unit::count ? unit : rank, from))));
      UNROLL for (int i = 0; i < 4; ++i) total[i] += partial[i];
    }
    total = made_adjacent(total);
    epilogue.store(places[round], epilogue.apply(op, total, places[round], residuals[round]));
  }
}
