// The kernel for throughput: each block walks through many tiles, and loads the next while it finishes this one.
#pragma once

#include "backends/cuda/hopper/device/loader.cuh"
#include "backends/cuda/hopper/device/outlet.cuh"

template <class Tiles, u32 Buffers, int Terms, class Out, class Epilogue>
RABBET_INLINE void run_persistent(const Product<Terms>& product, const Out& outlet, Epilogue epilogue) {
  constexpr u32 cluster = Tiles::paired ? 2 : 1;
  const u32 warp = uniform(warp_index()), steps = product.steps, tiles = product.tiles;
  const u32 first_tile = blockIdx.x / cluster, tile_step = gridDim.x / cluster;
  if (warp == Tiles::warps && elect()) product.terms[0].right.prefetch_descriptor();
  Pipeline<Tiles> ring(product.stages);
  ring.init_barriers(warp);
  publish_barriers<Tiles::paired>();

  if (warp == Tiles::warps) {
    if (!elect()) return;
    Loader<Tiles, Terms> loader(product, ring, product.template corner<Tiles>(first_tile), 0, steps);
    for (u32 tile = first_tile; tile < tiles; tile += tile_step) loader.load(product.template corner<Tiles>(tile));
    return loader.finish();
  }

  using WarpDrain = Drain<typename Tiles::T, Out, Tiles::slabs, Tiles::columns, Buffers>;
  WarpDrain drain(outlet, ring.buffers() + warp * WarpDrain::bytes, ring.spare(warp, 0));
  const u32 team = Tiles::teams > 1 ? warp / Tiles::team_warps : 0;
  if (team > 0) ring.skip(steps);
  u32 turn = team ^ 1;
  for (u32 tile = first_tile + team * tile_step; tile < tiles; tile += Tiles::teams * tile_step, turn ^= 1) {
    Corner first = product.template corner<Tiles>(tile);
    first.row += Tiles::first_row(warp);
    typename Tiles::Tile sums;
    outlet.start(sums, first.column);
    if (tile < Tiles::teams * tile_step) await_previous_kernel();
    drain.request_residual(first);
    // Teams must take turns to be right, too: a wait for a stage that is two laps ahead would pass at once.
    if (Tiles::teams > 1) ring.turn(team).wait(turn);
    ring.multiply(sums, warp, steps, [&] {
      if (Tiles::teams > 1 && lane_index() == 0) ring.turn(team ^ 1).arrive();
    });
    if (Tiles::teams > 1) ring.skip(steps);
    drain.finish(epilogue, sums, first);
  }
}
