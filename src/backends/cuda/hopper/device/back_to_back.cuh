// Back-to-back GEMM, where memory is the limit. A CTA takes all columns of its rows, a tile at a time. Each finished
// tile of GEMM 0 is a slice of GEMM 1's A, and goes into it straight from the registers.
#pragma once

#include "backends/cuda/hopper/device/epilogue.cuh"
#include "backends/cuda/hopper/device/mainloop.cuh"

/// GEMM 1 is at most `N1` wide. Its constant `b1` passes through the same pipeline, a K tile a stage. GEMM 0's
/// `tiles_n` is 1, and its width is a whole number of tiles. The producer warpgroup gives up its registers.
template <class Config, u32 Registers, u32 N1, u32 Buffers0, u32 Buffers1, int Count, class Epilogue0, class Op0,
          class Epilogue1, class Op1>
RABBET_INLINE void back_to_back_gemm(const MainloopParams<Count>& params, const Epilogue0& epilogue0, Op0 op0,
                                     const TensorMap& b1, const Epilogue1& epilogue1, Op1 op1) {
  using T = typename Config::T;
  constexpr u32 k_tiles1 = Config::n / box_columns;
  static_assert(Config::m_tiles == 1 && !Config::ping_pong && !Config::multicast &&
                N1 * box_row_bytes <= Config::stage_bytes);
  const u32 warp = uniform(warp_index()), k_tiles = params.k_tiles, tiles = params.tiles, n0 = epilogue0.n;
  if (warp == Config::warps && elect_sync()) prefetch_tensormap(params.gemms[0].b);
  Pipeline<Config> pipeline(params.stages);
  pipeline.init_barriers(warp);
  fence_mbarrier_init<false>();

  if (warp >= Config::warps) {
    setmaxnreg_dec<40>();
    if (warp > Config::warps || !elect_sync()) return;
    Producer<Config, Count> producer(params, pipeline, Config::tile_at(params, blockIdx.x), 0, k_tiles);
    prefetch_tensormap(b1);
    for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      for (TileCoord at = Config::tile_at(params, tile); at.column < n0; at.column += Config::n) {
        producer.load(at);
        NO_UNROLL for (u32 i = 0; i < k_tiles1; ++i, pipeline.advance()) {
          pipeline.producer_acquire();
          pipeline.full().arrive_expect_tx(N1 * box_row_bytes);
          cp_async_bulk_tensor(pipeline.stage(), b1, {0, 0, at.column + i * box_columns}, pipeline.full());
        }
      }
    }
    return;
  }

  setmaxnreg_inc<Registers>();
  using Store0 = EpilogueStore<T, Epilogue0, 1, Config::n, Buffers0>;
  using Store1 = EpilogueStore<T, Epilogue1, 1, N1, Buffers1>;
  const u32 buffers = pipeline.buffers() + warp * (Store0::bytes + Store1::bytes);
  Store0 store0(epilogue0, buffers, pipeline.spare(warp, 0));
  Store1 store1(epilogue1, buffers + Store0::bytes, pipeline.spare(warp, 1));
  const auto first_of = [&](u32 tile) {
    TileCoord first = Config::tile_at(params, tile);
    first.row += Config::first_row(warp);
    return first;
  };
  griddepcontrol_wait();
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const TileCoord first = first_of(tile);
    Array<Accumulators<N1>, 1> acc1;
    epilogue1.init(acc1, 0);
    store1.load_residual(first);
    NO_UNROLL for (TileCoord at = first; at.column < n0; at.column += Config::n) {
      typename Config::Tile acc0;
      epilogue0.init(acc0, at.column);
      store0.load_residual(at);
      // So few K tiles cannot hide a trip to memory, so each residual comes into the L2 cache a tile ahead.
      if (at.column + Config::n < n0)
        store0.prefetch_residual({at.batch, at.row, at.column + Config::n});
      else if (tile + gridDim.x < tiles)
        store0.prefetch_residual(first_of(tile + gridDim.x));
      mma_mainloop(pipeline, acc0, warp, k_tiles, [] {});
      auto a1 = store0.run(op0, acc0, at);

      Mbarrier used[k_tiles1];
      fence_operand(a1), fence_operand(acc1);
      UNROLL for (u32 i = 0; i < k_tiles1; ++i, pipeline.advance()) {
        pipeline.consumer_wait();
        wgmma_fence();
        UNROLL for (u32 k = 0; k < box_columns / mma_k; ++k)
            Wgmma<T, N1>::mma_async(acc1[0], a1[i][k], SmemDescriptor<false>::at(pipeline.stage()).at_k(k));
        wgmma_commit_group();
        used[i] = pipeline.empty();
      }
      wgmma_wait_group<0>();
      fence_operand(a1), fence_operand(acc1);
      UNROLL for (const Mbarrier stage : used) pipeline.consumer_release(stage);
    }
    store1.run(op1, acc1, first);
  }
}
