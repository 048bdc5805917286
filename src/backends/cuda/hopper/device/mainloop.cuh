// The warp-specialised GEMM mainloop: a producer thread issues TMA loads, and consumer warpgroups run wgmma on them.
// A stage holds one K tile of 128 bytes: A's rows, and then B's. A convolution is an implicit GEMM: TMA's im2col mode
// loads one tap of the filter at a time, and fills the padding and every tail with zeros. persistent.cuh, split_k.cuh
// and back_to_back.cuh hold the kernels that run it.
#pragma once

#include "backends/cuda/hopper/device/groups.cuh"
#include "backends/cuda/hopper/device/pipeline.cuh"

/// A CTA's tile is `Warpgroups` x `MTiles` x 64 rows by `N`. In a `PingPong`, two sets of such warpgroups take tiles in
/// turn, so that one's epilogue hides under the other's mainloop. With `Multicast`, two CTAs have the same columns, and
/// each loads half of B for both. With `Thirds`, a tile has the same 64 columns of each third of B. Each hexadecimal
/// digit of `KSteps`, from the last, is for a K tile in turn, and has a bit for each of its four wgmmas that has more
/// than zeros to multiply. For `Run` see codes.cuh. If it `KeepsB`, each K tile has a stage, where its weights stay.
/// hopper/tiling.h is the host's side of this.
template <class Element, int Warpgroups, int MTiles, int N, bool PingPong, bool Multicast, bool BMnMajor, bool HasDepth,
          Groups Grouping, bool Thirds, bool SplitsF32, u32 KSteps, u32 Run, bool KeepsB>
struct GemmConfig {
  using T = Element;
  using Tile = Array<Array<Sum<T>, N / 2>, MTiles>;
  static constexpr bool ping_pong = PingPong, multicast = Multicast, b_mn_major = BMnMajor, has_depth = HasDepth,
                        thirds = Thirds, splits_f32 = SplitsF32, keeps_b = KeepsB;
  static constexpr u32 k_tile = box_row_bytes / sizeof(T), run = Run;
  static constexpr u32 k_period = 1 + (KSteps > 0xf) + (KSteps > 0xff) + (KSteps > 0xfff);
  static constexpr Groups groups = Grouping;
  static constexpr u32 m_tiles = MTiles, m = Warpgroups * MTiles * wgmma_m, n = N;
  static constexpr u32 tile_warps = Warpgroups * warpgroup_warps, warps = (PingPong ? 2 : 1) * tile_warps;
  static constexpr u32 a_bytes = m * box_row_bytes, stage_bytes = a_bytes + (SplitsF32 ? 2 : 1) * N * box_row_bytes;

  RABBET_INLINE static u32 k_steps(u32 turn) { return KSteps >> 4 * turn & 0xf; }
  RABBET_INLINE static u32 first_m_tile(u32 warp) { return warp / warpgroup_warps % Warpgroups * MTiles; }
  RABBET_INLINE static u32 first_row(u32 warp) {
    return first_m_tile(warp) * wgmma_m + warp % warpgroup_warps * warp_rows;
  }

  /// Of a convolution's result.
  template <int Count>
  RABBET_INLINE static Im2colCoord pixel_at(const MainloopParams<Count>& params, u32 row) {
    const u32 line = params.width.divide(row), plane = params.height.divide(line);
    const u32 image = HasDepth ? params.depth.divide(plane) : plane;
    return {image, HasDepth ? int(plane - image * u32(params.depth.value)) : 0,
            int(line - plane * u32(params.height.value)), int(row - line * u32(params.width.value))};
  }

  /// The tile scheduler. Columns vary fastest, so that CTAs which read the same rows run together.
  template <int Count>
  RABBET_INLINE static TileCoord tile_at(const MainloopParams<Count>& params, u32 tile) {
    if (params.backward) tile = params.tiles - 1 - tile;
    const u32 line = params.tiles_n.divide(tile), batch = params.tiles_m.divide(line);
    const u32 row = line - batch * u32(params.tiles_m.value);
    const u32 column = (tile - line * u32(params.tiles_n.value)) * (Thirds ? box_columns : N);
    return {batch, (Multicast ? 2 * row + blockIdx.x % 2 : row) * m, column};
  }

  /// A warp's first element of a tile.
  template <int Count>
  RABBET_INLINE static TileCoord first_of(const MainloopParams<Count>& params, u32 tile, u32 warp) {
    const TileCoord at = tile_at(params, tile);
    return {at.batch, at.row + first_row(warp), at.column};
  }
};

/// The consumer: adds the next K tiles to a warp's accumulators. `on_last_issued` runs while the last are in flight.
template <class Config, class Callback>
RABBET_INLINE void mma_mainloop(Pipeline<Config>& pipeline, typename Config::Tile& acc, u32 warp, u32 k_tiles,
                                Callback on_last_issued) {
  constexpr u32 m_tile_bytes = wgmma_m * box_row_bytes;
  const u32 first = Config::first_m_tile(warp);
  Mbarrier previous{};
  // Sums of integers hold no bias, so the first MMA overwrites them, and nothing need clear them.
  constexpr bool overwrites = is_same<Sum<typename Config::T>, i32>;
  if constexpr (overwrites) undefine(acc);
  fence_operand(acc);
  __builtin_assume(k_tiles > 0);  // a way round the loop would have ptxas move the accumulators, and then serialize it
  NO_UNROLL for (u32 k_tile = 0; k_tile < k_tiles;) {
    UNROLL for (u32 turn = 0; turn < Config::k_period; ++turn, ++k_tile, pipeline.advance()) {
      const auto a = SmemDescriptor<false>::at(pipeline.stage()).after(first * m_tile_bytes);
      const auto b = SmemDescriptor<Config::b_mn_major>::at(pipeline.stage()).after(Config::a_bytes);
      pipeline.consumer_wait();
      wgmma_fence();
      UNROLL for (u32 k = 0; k < 4; ++k) {
        if ((Config::k_steps(turn) >> k & 1) == 0) continue;
        const bool adds = turn > 0 || Config::k_steps(0) % (1 << k) != 0 || k_tile > 0;
        UNROLL for (u32 i = 0; i < Config::m_tiles; ++i) {
          using Mma = Wgmma<typename Config::T, Config::n>;
          if constexpr (overwrites)
            Mma::mma_async(acc[i], a.after(i * m_tile_bytes).at_k(k), b.at_k(k), adds);
          else
            Mma::mma_async(acc[i], a.after(i * m_tile_bytes).at_k(k), b.at_k(k));
        }
      }
      wgmma_commit_group();
      wgmma_wait_group<1>();  // one group stays in flight, so the stage to release is the one before
      if (k_tile > 0) pipeline.consumer_release(previous);
      previous = pipeline.empty();
    }
  }
  on_last_issued();
  wgmma_wait_group<0>();
  fence_operand(acc);
  pipeline.consumer_release(previous);
}

/// Loads the K tiles [begin, end) of one output tile after another.
template <class Config, int Count>
class Producer {
 public:
  /// Weights do not depend on the previous kernel: while that still runs (PDL), this fills the pipeline with those of
  /// the first tile, and prefetches its share of the rest into the L2 cache.
  RABBET_INLINE Producer(const MainloopParams<Count>& params, Pipeline<Config>& pipeline, TileCoord first, u32 begin,
                         u32 end)
      : params_(params), pipeline_(pipeline), begin_(begin), end_(end) {
    if (params.b_is_constant) {
      primed_ = min(pipeline.stages(), end - begin);
      Pipeline<Config> ahead = pipeline;
      NO_UNROLL for (u32 k = begin; k < begin + primed_; ++k, ahead.advance()) {
        ahead.full().arrive_expect_tx(Config::stage_bytes);
        at_k_tile(k, [&](const GemmOperands& gemm, const KIterator& at) { load_b(ahead, gemm, at, first); });
      }
    }
    UNROLL for (const GemmOperands& gemm : params.gemms) prefetch_tensormap(gemm.a);
    if (!params.b_is_constant) griddepcontrol_wait();
    if (!params.b_is_constant || Config::b_mn_major || Config::thirds) return;
    const u32 tile_m = first.row / Config::m / (Config::multicast ? 2 : 1);
    NO_UNROLL for (u32 k = begin + primed_ + tile_m; k < end; k += u32(params.tiles_m.value)) {
      at_k_tile(k, [&](auto& gemm, auto& at) { cp_async_bulk_prefetch_tensor(gemm.b, b_coord(gemm, at, first)); });
    }
  }

  RABBET_INLINE void load(TileCoord tile) {
    const Im2colCoord pixel = Config::pixel_at(params_, tile.row);
    const u32 channel = Config::groups != Groups::none ? first_channel(params_.groups, tile.column) : 0;
    u32 first = 0;
    UNROLL for (const GemmOperands& gemm : params_.gemms) {
      const u32 begin = max(begin_, first), end = min(end_, first + gemm.k_tiles);
      KIterator at(gemm, begin - first);
      const auto corner = [](const FilterAxis& axis, int place) { return int(place * axis.stride - axis.padding); };
      const Im2colCoord origin{pixel.image, corner(gemm.z, pixel.z), corner(gemm.y, pixel.y), corner(gemm.x, pixel.x)};
      if (gemm.is_im2col) {
        load_k_tiles(gemm, at, tile, int(end - begin), [&] {
          const u32 to = pipeline_.stage();
          if constexpr (Config::has_depth)
            cp_async_bulk_tensor_im2col(to, gemm.a, origin, channel + at.channel, at.dz, at.dy, at.dx,
                                        pipeline_.full());
          else
            cp_async_bulk_tensor_im2col(to, gemm.a, origin, channel + at.channel, at.dy, at.dx, pipeline_.full());
        });
      } else {
        const u32 batch = tile.batch * gemm.a_is_batched;
        load_k_tiles(gemm, at, tile, int(end - begin), [&] {
          cp_async_bulk_tensor(pipeline_.stage(), gemm.a, {batch, tile.row, channel + at.channel}, pipeline_.full());
        });
      }
      first += gemm.k_tiles;
    }
  }

  /// With multicast the other CTA still signals this one's mbarriers, which must last until it has.
  RABBET_INLINE void tail() {
    NO_UNROLL for (u32 i = 0; Config::multicast && i < pipeline_.stages(); ++i, pipeline_.advance())
        pipeline_.producer_acquire();
  }

 private:
  struct KIterator {
    u32 tap, channel, dz, dy, dx;

    RABBET_INLINE KIterator(const GemmOperands& gemm, u32 k_tile) : tap(gemm.tap_k_tiles.divide(k_tile)) {
      const u32 filter_row = gemm.filter_width.divide(tap);
      channel = (k_tile - tap * u32(gemm.tap_k_tiles.value)) * Config::k_tile;
      const u32 filter_plane = Config::has_depth ? gemm.filter_height.divide(filter_row) : 0;
      dz = filter_plane * gemm.z.dilation;
      dy = (filter_row - filter_plane * gemm.y.taps) * gemm.y.dilation;
      dx = (tap - filter_row * gemm.x.taps) * gemm.x.dilation;
    }

    RABBET_INLINE void advance(const GemmOperands& gemm) {
      channel += Config::k_tile;
      if (channel == u32(gemm.tap_k_tiles.value) * Config::k_tile) channel = 0, ++tap, dx += gemm.x.dilation;
      if (dx == gemm.x.taps * gemm.x.dilation) dx = 0, dy += gemm.y.dilation;
      if (Config::has_depth && dy == gemm.y.taps * gemm.y.dilation) dy = 0, dz += gemm.z.dilation;
    }
  };

  template <class Body>
  RABBET_INLINE void at_k_tile(u32 k_tile, Body body) const {
    UNROLL for (const GemmOperands& gemm : params_.gemms) {
      const KIterator at(gemm, k_tile);
      if (Count == 1 || k_tile < gemm.k_tiles) return body(gemm, at);
      k_tile -= gemm.k_tiles;
    }
  }

  /// At a small batch this thread's latency is the critical path, so each kind of load has tight loops of its own.
  template <class LoadA>
  RABBET_INLINE void load_k_tiles(const GemmOperands& gemm, KIterator& at, TileCoord tile, int count, LoadA load_a) {
    NO_UNROLL for (; count > 0 && primed_ > 0; --count, --primed_, at.advance(gemm), pipeline_.advance()) {
      // Only inside the loop does the wait stay behind the arithmetic that leads up to it.
      asm volatile("{.reg .pred p; setp.eq.u32 p, %0, 0; @p griddepcontrol.wait; mov.u32 %0, 1;}"
                   : "+r"(has_waited_)::"memory");
      load_a();
    }
    NO_UNROLL for (; count > 0; --count, at.advance(gemm), pipeline_.advance()) {
      pipeline_.producer_acquire();
      pipeline_.full().arrive_expect_tx(Config::keeps_b ? Config::a_bytes : Config::stage_bytes);
      load_a();
      if (!Config::keeps_b) load_b(pipeline_, gemm, at, tile);
    }
  }

  /// A filter's taps are the batch of its tensor map.
  RABBET_INLINE static TileCoord b_coord(const GemmOperands& gemm, const KIterator& at, TileCoord tile) {
    const u32 half = Config::multicast ? blockIdx.x % 2 * Config::n / 2 : 0;
    return {at.tap + tile.batch * gemm.b_is_batched, tile.column + half,
            (Config::splits_f32 ? f32_parts : 1) * at.channel};
  }

  RABBET_INLINE void load_b(const Pipeline<Config>& pipeline, const GemmOperands& gemm, const KIterator& at,
                            TileCoord tile) const {
    const TileCoord from = b_coord(gemm, at, tile);
    const u32 to = pipeline.stage() + Config::a_bytes;
    if constexpr (Config::b_mn_major) {
      UNROLL for (u32 n = 0; n < Config::n; n += box_columns) {
        cp_async_bulk_tensor(to + n * box_row_bytes, gemm.b, {from.batch, from.column, from.row + n}, pipeline.full());
      }
    } else if constexpr (Config::thirds) {
      UNROLL for (u32 n = 0; n < Config::n; n += box_columns) {
        const u32 row = from.row + n * u32(params_.tiles_n.value);
        cp_async_bulk_tensor(to + n * box_row_bytes, gemm.b, {from.batch, row, from.column}, pipeline.full());
      }
    } else if constexpr (Config::multicast) {
      cp_async_bulk_tensor_multicast(to + (from.row - tile.column) * box_row_bytes, gemm.b, from, pipeline.full());
    } else {
      cp_async_bulk_tensor(to, gemm.b, from, pipeline.full());
      if (Config::splits_f32)  // the low parts, and half a box that is not used
        cp_async_bulk_tensor(to + Config::n * box_row_bytes, gemm.b, {from.batch, from.row, from.column + box_columns},
                             pipeline.full());
    }
  }

  const MainloopParams<Count>& params_;
  Pipeline<Config>& pipeline_;
  u32 begin_, end_, primed_ = 0, has_waited_ = 0;
};
