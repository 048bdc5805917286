// Back-to-back GEMM, where memory is the limit. A CTA takes all columns of its rows, a tile at a time. Each finished
// tile of GEMM 0 is a slice of GEMM 1's A, and goes into it straight from the registers. A narrow GEMM ahead of both,
// such as a bottleneck's 3x3 convolution, can give GEMM 0 its A likewise: its arithmetic then overlaps their traffic.
#pragma once

#include "backends/cuda/hopper/device/epilogue.cuh"
#include "backends/cuda/hopper/device/mainloop.cuh"

/// For an A in registers, constant weights pass through the pipeline alone, a K tile a stage.
template <u32 N, u32 KTiles, class Config>
RABBET_INLINE void load_weights(Pipeline<Config>& pipeline, const TensorMap& b, u32 column, u32 k) {
  static_assert(N * box_row_bytes <= Config::stage_bytes);
  NO_UNROLL for (u32 i = 0; i < KTiles; ++i, pipeline.advance()) {
    pipeline.producer_acquire();
    pipeline.full().arrive_expect_tx(N * box_row_bytes);
    cp_async_bulk_tensor(pipeline.stage(), b, {0, column, k + i * Config::k_tile}, pipeline.full());
  }
}

template <class Config, u32 N>
using WideTile = Array<Array<Sum<typename Config::T>, N / 2>, 1>;

template <class Config, class Total, int Values, class Subtile, int KTiles>
RABBET_INLINE void mma_from_registers(Pipeline<Config>& pipeline, Array<Array<Total, Values>, 1>& acc,
                                      Array<Subtile, KTiles>& a) {
  Mbarrier used[KTiles];
  fence_operand(a), fence_operand(acc);
  UNROLL for (u32 i = 0; i < KTiles; ++i, pipeline.advance()) {
    pipeline.consumer_wait();
    wgmma_fence();
    UNROLL for (u32 k = 0; k < box_columns / mma_k; ++k) Wgmma<typename Config::T, 2 * Values>::mma_async(
        acc[0], a[i][k], SmemDescriptor<false>::at(pipeline.stage()).at_k(k));
    wgmma_commit_group();
    used[i] = pipeline.empty();
  }
  wgmma_wait_group<0>();
  fence_operand(a), fence_operand(acc);
  UNROLL for (const Mbarrier stage : used) pipeline.consumer_release(stage);
}

/// In TF32 a lane's four adjacent results are its share of two A fragments, so each 16 K of the weights go in that
/// order.
RABBET_INLINE void permute_weights(const Operand<const f32, 2>& from, f32* to, u32 k, u32 count) {
  const u32 own = blockIdx.x * blockDim.x + threadIdx.x, lane = own % 4;
  const u32 source = own % k / 16 * 16 + lane % 2 * 8 + lane / 2 * 4 + own / 4 % 4;
  if (own < count) to[own] = *from.address({Index(own / k), Index(source)});
}

/// The GEMM ahead, which is one tile wide. The mainloop is then its own, and `b0` are GEMM 0's weights.
template <class Epilogue, class Op>
struct HeadGemm {
  const Epilogue& epilogue;
  Op op;
  const TensorMap& b0;

  template <class Config>
  RABBET_INLINE auto run(Pipeline<Config>& pipeline, u32 warp, u32 k_tiles, TileCoord first) const {
    typename Config::Tile acc;
    epilogue.init(acc, 0);
    mma_mainloop(pipeline, acc, warp, k_tiles, [] {});
    return store_for<Config, Config::n, 0>(epilogue, 0, {}).run(op, acc, first);
  }
};

struct NoHead {
  template <class Config>
  RABBET_INLINE bool run(Pipeline<Config>&, u32, u32, TileCoord) const {
    return false;
  }
};

/// GEMM 0's width is a whole number of tiles of `N0`, and GEMM 1 is at most `N1` wide. `tiles_n` is 1.
/// The producer warpgroup gives up its registers.
template <class Config, u32 Registers, u32 N0, u32 N1, u32 Buffers0, u32 Buffers1, u32 Run1, int Count, class Epilogue0,
          class Op0, class Epilogue1, class Op1, class Head = NoHead>
RABBET_INLINE void back_to_back_gemm(const MainloopParams<Count>& params, const Epilogue0& epilogue0, Op0 op0,
                                     const TensorMap& b1, const Epilogue1& epilogue1, Op1 op1, Head head = {}) {
  constexpr bool has_head = !is_same<Head, NoHead>;
  static_assert(Config::m_tiles == 1 && !Config::ping_pong && !Config::multicast);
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
      for (TileCoord at = Config::tile_at(params, tile); at.column < n0; at.column += N0) {
        if (!has_head || at.column == 0) producer.load(at);
        if constexpr (has_head) load_weights<N0, Config::n / Config::k_tile>(pipeline, head.b0, at.column, 0);
        load_weights<N1, N0 / Config::k_tile>(pipeline, b1, 0, at.column);
      }
    }
    return;
  }

  setmaxnreg_inc<Registers>();
  const u32 buffers = pipeline.buffers() + warp * (Buffers0 + Buffers1) * subtile_bytes;
  auto store0 = store_for<Config, N0, Buffers0>(epilogue0, buffers, pipeline.spare(warp, 0));
  auto store1 =
      store_for<Config, N1, Buffers1, Run1>(epilogue1, buffers + Buffers0 * subtile_bytes, pipeline.spare(warp, 1));
  constexpr bool loads_ahead = decltype(store0)::loads_ahead;
  griddepcontrol_wait();
  if (loads_ahead) store0.load_residual(Config::first_of(params, blockIdx.x, warp));
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const TileCoord first = Config::first_of(params, tile, warp);
    if (has_head) {
      if (!loads_ahead) store0.load_residual(first);
      // Memory would idle while the head multiplies.
      NO_UNROLL for (u32 column = N0; column < n0; column += N0)
          store0.prefetch_residual({first.batch, first.row, column});
    }
    auto a0 = head.run(pipeline, warp, k_tiles, first);
    WideTile<Config, N1> acc1;
    epilogue1.init(acc1, 0);
    store1.load_residual(first);
    NO_UNROLL for (TileCoord at = first; at.column < n0; at.column += N0) {
      WideTile<Config, N0> acc0;
      epilogue0.init(acc0, at.column);
      const bool has_next = at.column + N0 < n0 || tile + gridDim.x < tiles;
      const TileCoord next = at.column + N0 < n0 ? TileCoord{at.batch, at.row, at.column + N0}
                                                 : Config::first_of(params, tile + gridDim.x, warp);
      if (loads_ahead && tile + gridDim.x < tiles)
        store0.prefetch_residual({at.batch, Config::first_of(params, tile + gridDim.x, warp).row, at.column});
      if (!loads_ahead && (!has_head || at.column > 0)) store0.load_residual(at);
      if constexpr (has_head) {
        redefine(a0, k_tiles >> 31);
        mma_from_registers(pipeline, acc0, a0);
      } else {
        // So few K tiles cannot hide a trip to memory, so each residual comes into the L2 cache a tile ahead.
        if (!loads_ahead && has_next) store0.prefetch_residual(next);
        mma_mainloop(pipeline, acc0, warp, k_tiles, [] {});
      }
      auto a1 = [&] {
        if constexpr (loads_ahead)
          return store0.run(op0, acc0, at, has_next, next);
        else
          return store0.run(op0, acc0, at);
      }();
      mma_from_registers(pipeline, acc1, a1);
    }
    store1.run(op1, acc1, first);
  }
}
