// Two products back to back, where memory is the limit. A block takes all columns of its rows, a tile at a time. Each
// finished tile is a slice of the second product's left operand, and goes into it straight from the registers.
#pragma once

#include "backends/cuda/hopper/device/loader.cuh"
#include "backends/cuda/hopper/device/outlet.cuh"

/// The second product is at most `Columns` wide. Its constant `weights` pass through the same ring, 64 rows a stage.
/// The first one's `column_tiles` is 1, and its width is a whole number of tiles.
/// The loader has a whole group of warps, which hand their registers to the others.
template <class Tiles, u32 Registers, u32 Columns, u32 MiddleBuffers, u32 Buffers, int Terms, class Middle, class Out,
          class FirstEpilogue, class Epilogue>
RABBET_INLINE void run_chained(const Product<Terms>& product, const Middle& middle, FirstEpilogue first_epilogue,
                               const TensorMap& weights, const Out& outlet, Epilogue epilogue) {
  using T = typename Tiles::T;
  constexpr u32 chunks = Tiles::columns / box_columns;
  static_assert(Tiles::slabs == 1 && Tiles::teams == 1 && !Tiles::paired &&
                Columns * box_row_bytes <= Tiles::stage_bytes);
  const u32 warp = uniform(warp_index()), steps = product.steps, tiles = product.tiles, width = middle.columns;
  if (warp == Tiles::warps && elect()) product.terms[0].right.prefetch_descriptor();
  Pipeline<Tiles> ring(product.stages);
  ring.init_barriers(warp);
  publish_barriers<false>();

  if (warp >= Tiles::warps) {
    keep_only_registers<40>();
    if (warp > Tiles::warps || !elect()) return;
    Loader<Tiles, Terms> loader(product, ring, product.template corner<Tiles>(blockIdx.x), 0, steps);
    weights.prefetch_descriptor();
    for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      for (Corner at = product.template corner<Tiles>(tile); at.column < width; at.column += Tiles::columns) {
        loader.load(at);
        NO_UNROLL for (u32 c = 0; c < chunks; ++c, ring.advance()) {
          ring.await_empty();
          ring.full().arrive_and_expect(Columns * box_row_bytes);
          weights.load(ring.stage(), ring.full(), {0, 0, at.column + c * box_columns});
        }
      }
    }
    return;
  }

  claim_registers<Registers>();
  using MiddleDrain = Drain<T, Middle, 1, Tiles::columns, MiddleBuffers>;
  using LastDrain = Drain<T, Out, 1, Columns, Buffers>;
  const u32 buffers = ring.buffers() + warp * (MiddleDrain::bytes + LastDrain::bytes);
  MiddleDrain middle_drain(middle, buffers, ring.spare(warp, 0));
  LastDrain drain(outlet, buffers + MiddleDrain::bytes, ring.spare(warp, 1));
  const auto first_of = [&](u32 tile) {
    Corner first = product.template corner<Tiles>(tile);
    first.row += Tiles::first_row(warp);
    return first;
  };
  await_previous_kernel();
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Corner first = first_of(tile);
    Pack<Sums<Columns>, 1> totals;
    outlet.start(totals, 0);
    drain.request_residual(first);
    NO_UNROLL for (Corner at = first; at.column < width; at.column += Tiles::columns) {
      typename Tiles::Tile sums;
      middle.start(sums, at.column);
      middle_drain.request_residual(at);
      // So few steps cannot hide a trip to memory, so each residual comes into the L2 cache a tile ahead.
      if (at.column + Tiles::columns < width)
        middle_drain.prefetch_residual({at.plane, at.row, at.column + Tiles::columns});
      else if (tile + gridDim.x < tiles)
        middle_drain.prefetch_residual(first_of(tile + gridDim.x));
      ring.multiply(sums, warp, steps, [] {});
      auto left = middle_drain.finish(first_epilogue, sums, at);

      Barrier used[chunks];
      pin(left), pin(totals);
      UNROLL for (u32 c = 0; c < chunks; ++c, ring.advance()) {
        ring.await_full();
        open_mma_group();
        UNROLL for (u32 k = 0; k < box_columns / mma_depth; ++k)
            Wgmma<T, Columns>::add(totals[0], left[c][k], SharedOperand<false>::at(ring.stage()).step(k));
        close_mma_group();
        used[c] = ring.empty();
      }
      await_mma_groups<0>();
      pin(left), pin(totals);
      UNROLL for (const Barrier stage : used) ring.release(stage);
    }
    drain.finish(epilogue, totals, first);
  }
}
