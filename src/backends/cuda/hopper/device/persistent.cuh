// Persistent GEMM for large problems: each CTA takes many tiles, and loads the next during this one's epilogue.
#pragma once

#include "backends/cuda/hopper/device/epilogue.cuh"
#include "backends/cuda/hopper/device/prologue.cuh"

/// What a GEMM does for a norm beside it: see deferred_norm.cuh and column_sums.cuh. Tiles are given with their flat
/// rows.
struct NoNorm {
  RABBET_INLINE void run_spare_warp(u32) const {}
  template <class Config>
  RABBET_INLINE bool fetch(TileCoord) const {
    return false;
  }
  template <class Config>
  RABBET_INLINE void apply(typename Config::Tile&, TileCoord, bool) const {}
  template <class Config, class Results>
  RABBET_INLINE void measure(const Results&, TileCoord, u32) const {}
  template <class Op>
  RABBET_INLINE Op around(Op op) const {
    return op;
  }
  RABBET_INLINE void finish(u32, u32, u32) const {}
};

template <class Config, class Epilogue>
RABBET_INLINE void keep_groups_apart(const MainloopParams<1>& params, const Epilogue& epilogue,
                                     typename Config::Tile& acc, TileCoord first) {
  const GemmOperands& gemm = params.gemms[0];
  UNROLL for (u32 m_tile = 0; m_tile < Config::m_tiles; ++m_tile) {
    redo_unless_finite(acc[m_tile], [&](u32 i) -> f32 {
      const TileCoord at{0, first.row + m_tile * wgmma_m + i / 2 % 2 * 8 + lane_index() / 4,
                         first.column + i / 4 * 8 + lane_index() % 4 * 2 + i % 2};
      if (!epilogue.holds(at)) return 0;
      return epilogue.bias_at(at.column) + plain_sum<typename Config::T>(params.groups, gemm.z, gemm.y, gemm.x,
                                                                         Config::pixel_at(params, at.row), at.column);
    });
  }
}

/// Unless `Registers` is 0, the producer is a whole warpgroup, which gives up its own so that the consumers have those.
template <class Config, u32 Buffers, u32 Registers, int Count, class Epilogue, class Op, class Before = NoPrologue,
          class Norm = NoNorm>
RABBET_INLINE void persistent_gemm(const MainloopParams<Count>& params, const Epilogue& epilogue, Op op,
                                   Before prologue = {}, Norm norm = {}) {
  constexpr u32 cluster = Config::multicast ? 2 : 1, sides = Config::ping_pong ? 2 : 1;
  const u32 warp = uniform(warp_index()), k_tiles = params.k_tiles, tiles = params.tiles;
  const u32 first_tile = blockIdx.x / cluster, tile_step = gridDim.x / cluster;
  if (warp == Config::warps && elect_sync()) prefetch_tensormap(params.gemms[0].b);
  Pipeline<Config> pipeline(params.stages);
  pipeline.init_barriers(warp);
  fence_mbarrier_init<Config::multicast>();

  if (warp >= Config::warps) {
    if constexpr (Registers > 0) setmaxnreg_dec<40>();
    if (warp > Config::warps) return norm.run_spare_warp(warp - Config::warps - 1);
    if (!elect_sync()) return;
    Producer<Config, Count> producer(params, pipeline, Config::tile_at(params, first_tile), 0, k_tiles);
    for (u32 tile = first_tile; tile < tiles; tile += tile_step) producer.load(Config::tile_at(params, tile));
    return producer.tail();
  }

  if constexpr (Registers > 0) setmaxnreg_inc<Registers>();
  auto store = [&] {
    if constexpr (Config::thirds)
      return typename Epilogue::template Store<Config>(epilogue, pipeline.buffers());
    else
      return store_for<Config, Config::n, Buffers>(epilogue, pipeline.buffers() + warp * Buffers * subtile_bytes,
                                                   pipeline.spare(warp, 0));
  }();
  const u32 side = Config::ping_pong ? warp / Config::tile_warps : 0;
  const auto other_side = pipeline.leap_of(Config::ping_pong ? k_tiles : 0);
  if (side > 0) pipeline.advance(other_side);
  u32 phase = side ^ 1;
  // A mainloop in 8 bits is too short to hide a trip to memory.
  constexpr bool looks_ahead = [] {
    if constexpr (sizeof(typename Config::T) == 1) return Epilogue::has_residual;
    return false;
  }();
  TileCoord next = Config::first_of(params, first_tile + side * tile_step, warp);
  for (u32 tile = first_tile + side * tile_step; tile < tiles; tile += sides * tile_step, phase ^= 1) {
    const TileCoord first = looks_ahead ? next : Config::first_of(params, tile, warp);
    typename Config::Tile acc;
    epilogue.init(acc, first.column);
    if (tile < sides * tile_step) {
      griddepcontrol_wait();
      prologue.template warm<Config>(first.row, 0, k_tiles);
    }
    store.load_residual(first);
    if constexpr (looks_ahead) {
      next = Config::first_of(params, tile + sides * tile_step, warp);
      if (tile + sides * tile_step < tiles) store.prefetch_residual(next);
    }
    const TileCoord flat{0, first.batch * epilogue.m + first.row, first.column};
    const auto fetched = norm.template fetch<Config>(flat);
    // The order is needed to be right, too: a wait for a stage that is two phases ahead would pass at once.
    if (Config::ping_pong) pipeline.order(side).wait(phase);
    prologue.mainloop(pipeline, acc, warp, first, 0, k_tiles, [&] {
      if (Config::ping_pong && lane_index() == 0) pipeline.order(side ^ 1).arrive();
    });
    if (Config::ping_pong) pipeline.advance(other_side);
    if constexpr (Config::groups == Groups::mixed) keep_groups_apart<Config>(params, epilogue, acc, first);
    norm.template apply<Config>(acc, flat, fetched);
    norm.template measure<Config>(store.run(norm.around(op), acc, first), flat, (first.batch + 1) * epilogue.m);
  }
  norm.finish(pipeline.first_stage(), Config::tile_at(params, first_tile).column,
              params.tiles_n.divide(first_tile) * cluster + blockIdx.x % cluster);
}
