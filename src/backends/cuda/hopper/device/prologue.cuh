// A GEMM's prologue: elementwise work on A, such as a batch norm and its ReLU, on its way through the registers.
#pragma once

#include "backends/cuda/codegen/device/mma_sync.cuh"
#include "backends/cuda/hopper/device/mainloop.cuh"

/// `Op` is a lambda like an epilogue's. A is `m` by `k`.
template <class Op>
struct Prologue {
  Op op;
  u32 m, k;

  /// Brings what the operation loads into the L1 cache, while the first stage is on its way.
  template <class Config>
  RABBET_INLINE void warm(u32 row, u32 begin, u32 end) const {
    constexpr u32 sector = 8, step = sector * Config::tile_warps * warp_size;
    const u32 own = threadIdx.x * sector % step;
    NO_UNROLL for (u32 first = begin * box_columns; first < end * box_columns; first += step) {
      u32 unused = bits_as<u32>(op({}, min(row, m - 1), min(min(first + own, end * box_columns - 2), k - 2)));
      fence_operand(unused);
    }
  }

  /// Like mma_mainloop, for the K tiles [begin, end) of a warp that starts at `first`.
  template <class Config, class Callback>
  RABBET_INLINE void mainloop(Pipeline<Config>& pipeline, typename Config::Tile& acc, u32 warp, TileCoord first,
                              u32 begin, u32 end, Callback on_last_issued) const {
    using T = typename Config::T;
    static_assert(Config::m_tiles == 1);
    const u32 row = first.row + lane_index() / 4;
    __builtin_assume(begin < end);
    NO_UNROLL for (u32 k_tile = begin; k_tile < end; ++k_tile, pipeline.advance()) {
      Array<Array<u32, 4>, box_columns / mma_k> a;
      pipeline.consumer_wait();
      UNROLL for (u32 j = 0; j < 4; ++j) a[j] =
          ldmatrix_x4<false>(matrix_row(pipeline.stage() + Config::first_row(warp) * box_row_bytes, j));
      const auto apply = [&](bool is_whole) {
        UNROLL for (u32 i = 0; i < 16; ++i) {
          const u32 column = k_tile * box_columns + lane_index() % 4 * 2 + i / 2 * 8;
          const auto pair = bits_as<Array<T, 2>>(a[i / 4][i % 4]);
          const u32 made = bits_as<u32>(op({to_compute(pair[0]), to_compute(pair[1])}, min(row + i % 2 * 8, m - 1),
                                           is_whole ? column : min(column, k - 2)));
          a[i / 4][i % 4] = is_whole || column < k ? made : 0;  // of TMA's zeros it may make a NaN
        }
      };
      (k_tile + 1) * box_columns <= k ? apply(true) : apply(false);

      const auto b = SmemDescriptor<Config::b_mn_major>::at(pipeline.stage()).after(Config::a_bytes);
      fence_operand(a), fence_operand(acc);
      wgmma_fence();
      UNROLL for (u32 j = 0; j < 4; ++j) Wgmma<T, Config::n>::mma_async(acc[0], a[j], b.at_k(j));
      wgmma_commit_group();
      wgmma_wait_group<0>();
      fence_operand(a), fence_operand(acc);
      pipeline.consumer_release(pipeline.empty());
    }
    on_last_issued();
  }
};

template <class Op>
RABBET_INLINE Prologue<Op> prologue_of(Op op, u32 m, u32 k) {
  return {op, m, k};
}

struct NoPrologue {
  template <class Config>
  RABBET_INLINE void warm(u32, u32, u32) const {}

  template <class Config, class Callback>
  RABBET_INLINE void mainloop(Pipeline<Config>& pipeline, typename Config::Tile& acc, u32 warp, TileCoord, u32 begin,
                              u32 end, Callback on_last_issued) const {
    mma_mainloop(pipeline, acc, warp, end - begin, on_last_issued);
  }
};
