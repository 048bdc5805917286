// The kernel for latency: one tile to a cluster of `Parts` blocks, which share out its depth.
//
// Sums move in units of 8 rows by 16 columns, four values a lane, which are dealt round the blocks. Every block sends
// each unit to its owner, which adds them in the order of their ranks. That takes one hop, gives the same bits every
// time, and needs no barrier at the end: an owner cannot exit before all that is sent to it has landed.
#pragma once

#include "backends/cuda/hopper/device/loader.cuh"
#include "backends/cuda/hopper/device/outlet.cuh"

template <class Tiles, u32 Parts>
struct Units {
  static constexpr u32 bytes = unit_bytes, of_warp = Tiles::columns / 8, count = Tiles::warps * of_warp;
  static constexpr u32 of_block = (count + Parts - 1) / Parts, slots = (of_block + Tiles::warps - 1) / Tiles::warps;

  /// The unit that a warp finishes in one of its slots. From `count` on there is none.
  RABBET_INLINE static u32 in_slot(u32 slot, u32 warp, u32 rank) {
    return Parts == 1 ? warp * of_warp + slot : (slot * Tiles::warps + warp) * Parts + rank;
  }

  RABBET_INLINE static Pack<f32, 4> share_of(const typename Tiles::Tile& sums, u32 i) {
    const f32* first = &sums[0][i / 2 * 8 + i % 2 * 2];
    return {first[0], first[1], first[4], first[5]};
  }

  /// Of a lane's four adjacent columns. A unit that does not exist lies outside any tensor.
  RABBET_INLINE static Corner place(u32 unit, Corner tile) {
    const u32 lane = lane_index(), i = unit % of_warp;
    const u32 row = tile.row + Tiles::first_row(unit / of_warp) + i % 2 * 8 + lane / 4;
    return {tile.plane, unit < count ? row : ~0u, tile.column + i / 2 * 16 + adjacent_column()};
  }
};

template <class Tiles, u32 Parts, int Terms, class Out, class Epilogue>
RABBET_INLINE void run_split(const Product<Terms>& product, const Out& outlet, Epilogue epilogue) {
  using Unit = Units<Tiles, Parts>;
  static_assert(Tiles::slabs == 1 && Tiles::teams == 1 && !Tiles::paired);
  const u32 warp = uniform(warp_index()), rank = blockIdx.x % Parts;
  const u32 begin = u32(product.steps) * rank / Parts, end = u32(product.steps) * (rank + 1) / Parts;
  const Corner tile = product.template corner<Tiles>(blockIdx.x / Parts);
  if (warp == Tiles::warps && elect()) product.terms[0].right.prefetch_descriptor();
  Pipeline<Tiles> ring(product.stages);
  const Barrier landed = ring.spare(0, 0);
  ring.init_barriers(warp);
  publish_barriers<(Parts > 1)>();

  if (warp == Tiles::warps) {
    if (!elect()) return;
    if (Parts > 1) landed.arrive_and_expect((Unit::count - rank + Parts - 1) / Parts * (Parts - 1) * Unit::bytes);
    return Loader<Tiles, Terms>(product, ring, tile, begin, end).load(tile);
  }

  typename Tiles::Tile sums;
  outlet.start(sums, tile.column, rank == 0);
  const auto inbox = [&](u32 unit, u32 from) {
    return ring.buffers() + (unit / Parts * Parts + from) * Unit::bytes + lane_index() * 16;
  };
  // Addresses are worked out while the previous kernel runs.
  Corner places[Unit::slots];
  UNROLL for (u32 slot = 0; slot < Unit::slots; ++slot) {
    places[slot] = Unit::place(Unit::in_slot(slot, warp, rank), tile);
    if (Parts > 1) pin(places[slot].row), pin(places[slot].column);
  }
  Pack<u32, Unit::of_warp> destinations, doorbells;
  UNROLL for (u32 i = 0; Parts > 1 && i < Unit::of_warp; ++i) {
    const u32 unit = warp * Unit::of_warp + i;
    pin(destinations[i] = in_block(unit % Parts, inbox(unit, rank)));
    pin(doorbells[i] = in_block(unit % Parts, landed.address));
  }
  await_previous_kernel();
  uint2 residuals[Unit::slots] = {};
  UNROLL for (u32 slot = 0; Out::has_residual && slot < Unit::slots; ++slot) {
    const Corner at = places[slot];
    const auto* residual = outlet.residual.data + outlet.flat_row(at) * outlet.residual.stride(0) + at.column;
    if (outlet.holds(at)) residuals[slot] = *reinterpret_cast<const uint2*>(residual);
  }
  ring.multiply(sums, warp, end - begin, [] {});

  if constexpr (Parts > 1) {
    UNROLL for (u32 i = 0; i < Unit::of_warp; ++i) {
      const u32 unit = warp * Unit::of_warp + i;
      if (unit % Parts == rank)
        store_vector(static_cast<f32*>(__cvta_shared_to_generic(inbox(unit, rank))), Unit::share_of(sums, i));
      else
        send(destinations[i], {doorbells[i]}, Unit::share_of(sums, i));
    }
    await_warps<Tiles::warps>();  // for the block's own parts, which take the short way
    landed.template wait<true>(0);
  }
  UNROLL for (u32 slot = 0; slot < Unit::slots; ++slot) {
    const u32 unit = Unit::in_slot(slot, warp, rank);
    Pack<f32, 4> total = Parts == 1 ? Unit::share_of(sums, slot) : Pack<f32, 4>{};
    UNROLL for (u32 from = 0; Parts > 1 && from < Parts; ++from) {
      const Pack<f32, 4> part =
          load_vector<4>(static_cast<f32*>(__cvta_shared_to_generic(inbox(unit < Unit::count ? unit : rank, from))));
      UNROLL for (int i = 0; i < 4; ++i) total[i] += part[i];
    }
    total = bits_as<Pack<f32, 4>>(made_adjacent(float2{total[0], total[1]}, float2{total[2], total[3]}));
    const auto residual = bits_as<Pack<typename Tiles::T, 4>>(residuals[slot]);
    outlet.store(places[slot], outlet.finish(epilogue, total, places[slot], residual));
  }
}
