// The consumers' mainloop for true f32: see codegen/device/split_f32.cuh. It stands where a prologue would.
#pragma once

#include "backends/cuda/codegen/device/split_f32.cuh"
#include "backends/cuda/hopper/device/prologue.cuh"

template <int Count, class Epilogue>
struct SplitMainloop : NoPrologue {
  const GemmSource (&sources)[Count];
  const Epilogue& epilogue;

  /// While one warpgroup splits its A and adds up its partial sums, another keeps the tensor cores busy.
  template <class Config, class Callback>
  RABBET_INLINE void mainloop(Pipeline<Config>& pipeline, typename Config::Tile& acc, u32 warp, TileCoord first,
                              u32 begin, u32 end, Callback) const {
    static_assert(Config::m_tiles == 1 && !Config::ping_pong);
    constexpr u32 width = Config::n == 128 && Config::m <= 128 ? 128 : 64;  // of the partial sums, as registers allow
    Accumulators<Config::n> total{};
    Accumulators<width> partial{};
    __builtin_assume(begin < end);
    NO_UNROLL for (u32 k_tile = begin; k_tile < end; ++k_tile, pipeline.advance()) {
      pipeline.consumer_wait();
      const u32 rows = pipeline.stage() + Config::first_row(warp) * box_row_bytes;
      Array<SplitFragments, 2> a{split_fragments(rows, 0), split_fragments(rows, 1)};
      UNROLL for (u32 column = 0; column < Config::n; column += width) {
        const auto b = SmemDescriptor<false>::at(pipeline.stage()).after(Config::a_bytes + column * box_row_bytes);
        fence_operand(a), fence_operand(partial);
        wgmma_fence();
        UNROLL for (int i = 0; i < 2 * split_products; ++i) {
          const int part = b_part(i / 2);
          const auto box = b.after(part / 2 * Config::n * box_row_bytes).at_k(part % 2 * 2 + i % 2);
          if (i == 0) Wgmma<bf16, width>::start_async(partial, a[0][a_part(0)], box);
          if (i > 0) Wgmma<bf16, width>::mma_async(partial, a[i % 2][a_part(i / 2)], box);
        }
        wgmma_commit_group();
        wgmma_wait_group<0>();
        fence_operand(a), fence_operand(partial);
        if (column + width == Config::n) pipeline.consumer_release(pipeline.empty());
        UNROLL for (u32 i = 0; i < width / 2; ++i) total[column / 2 + i] += partial[i];
      }
    }

    // The bias joins the last part of a split K, or each part would be rounded at its size.
    u32 k = 0;
    UNROLL for (const GemmSource& source : sources) k += source.k;
    epilogue.init(acc, first.column, end * split_k_tile == k);
    UNROLL for (f32& value : total.elements) value *= split_unscale;
    redo_unless_finite(total, [&](u32 i) {
      const TileCoord at{first.batch, first.row + i / 2 % 2 * 8 + lane_index() / 4,
                         first.column + i / 4 * 8 + lane_index() % 4 * 2 + i % 2};
      f32 sum = 0;
      int skipped = 0;
      UNROLL for (const GemmSource& source : sources) {
        const auto within = [&](u32 k_tile) {
          return min(max(int(k_tile * split_k_tile) - skipped, 0), int(source.k));
        };
        if (epilogue.holds(at)) sum = plain_product(source, at, within(begin), within(end), sum);
        skipped += source.k;
      }
      return sum;
    });
    UNROLL for (u32 i = 0; i < Config::n / 2; ++i) acc[0][i] += total[i];
  }
};
