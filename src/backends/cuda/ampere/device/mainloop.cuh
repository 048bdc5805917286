// The multistage mainloop: every thread copies its share of a K tile with cp.async, some stages ahead of the one that
// the warps read with ldmatrix and multiply with mma.sync. A stage holds 128 bytes of K: A's rows, and then B's.
// A convolution is an implicit GEMM. Each 16 bytes find their own tap, so few channels waste nothing.
#pragma once

#include "backends/cuda/ampere/device/params.h"
#include "backends/cuda/codegen/device/codes.cuh"
#include "backends/cuda/codegen/device/cp_async.cuh"
#include "backends/cuda/codegen/device/split_f32.cuh"

/// A CTA's tile is `WarpsM` x `WarpsN` warp tiles of `WarpM` x `WarpN`. In sliced-K, `Slices` such sets of warps take
/// the K tiles in turn, each with a pipeline of its own. `Rank` is the convolution's, or 0. ampere/tiling.h is the
/// host's side.
template <class Element, bool SplitsF32, int Rank, bool IsThin, u32 WarpsM, u32 WarpsN, u32 WarpM, u32 WarpN,
          u32 Slices, u32 Stages>
struct GemmConfig {
  using T = Element;
  static constexpr bool splits_f32 = SplitsF32;
  /// With few channels, a tile's patch of the image and all the weights fit in the L1 cache.
  static constexpr bool is_thin = IsThin;
  static constexpr int rank = Rank;
  static constexpr u32 m = WarpsM * WarpM, n = WarpsN * WarpN, slices = Slices, stages = Stages;
  static constexpr u32 warp_m = WarpM, warp_n = WarpN, slice_warps = WarpsM * WarpsN, threads = slice_warps * warp_size;
  static constexpr u32 k_tile = box_row_bytes / sizeof(T), b_row_bytes = SplitsF32 ? split_row_bytes : box_row_bytes;
  static constexpr u32 a_bytes = m * box_row_bytes, stage_bytes = a_bytes + n * b_row_bytes;
  using Tile = Array<Array<Array<Sum<T>, 4>, WarpN / 8>, WarpM / warp_rows>;

  RABBET_INLINE static u32 first_row(u32 warp) { return warp % slice_warps / WarpsN * WarpM; }
  RABBET_INLINE static u32 first_column(u32 warp) { return warp % WarpsN * WarpN; }
};

/// A thread's copies. It takes the same 16 bytes of every `step`-th row. Rows and columns past the end repeat the last.
template <class Config>
class Loader {
 public:
  RABBET_INLINE Loader(const GemmSource& source, TileCoord tile, u32 rows, u32 columns)
      : source_(source), chunk_(threadIdx.x % 8), row_(threadIdx.x % Config::threads / 8) {
    UNROLL for (u32 i = 0; i < Config::n / step; ++i) columns_[i] =
        tile.batch * source.b_batch_stride + min(tile.column + row_ + i * step, columns - 1) * source.b_stride;
    UNROLL for (u32 i = 0; i < Config::m / step; ++i) corners_[i] =
        corner_of<Config::rank>(source, {tile.batch, min(tile.row + row_ + i * step, rows - 1), tile.column});
  }

  RABBET_INLINE void load_a(u32 stage, u32 k_tile) const {
    const u32 k = k_of(k_tile);
    const Pixel to_tap = step_to<Config::rank>(source_, k);
    UNROLL for (u32 i = 0; i < Config::m / step; ++i) {
      const bool real = k < source_.k && (Config::rank == 0 || is_inside<Config::rank>(source_, corners_[i], to_tap));
      cp_async<16, Config::is_thin>(
          swizzled(stage, i), static_cast<const T*>(source_.a) + (real ? corners_[i].offset + to_tap.offset : 0), real);
    }
  }

  RABBET_INLINE void load_b(u32 stage, u32 k_tile) const {
    const u32 k = k_of(k_tile);
    UNROLL for (u32 i = 0; i < Config::n / step; ++i) {
      if constexpr (Config::splits_f32) {
        const u16* from =
            static_cast<const u16*>(source_.b) + columns_[i] + k_tile * f32_parts * split_k_tile + chunk_ * 8;
        const u32 to = stage + Config::a_bytes + (row_ + i * step) * split_row_bytes + chunk_ * 16;
        cp_async<16, Config::is_thin>(to, from, true);
        cp_async<16, Config::is_thin>(to + box_row_bytes, from + box_columns, true, chunk_ < 4);
      } else {
        const bool real = k < source_.k;
        cp_async<16, Config::is_thin>(swizzled(stage + Config::a_bytes, i),
                                      static_cast<const T*>(source_.b) + columns_[i] + (real ? k : 0), real);
      }
    }
  }

 private:
  using T = typename Config::T;
  static constexpr u32 step = Config::threads / 8;
  static_assert(Config::m % step == 0 && Config::n % step == 0);

  RABBET_INLINE u32 k_of(u32 k_tile) const { return k_tile * Config::k_tile + chunk_ * (16 / sizeof(T)); }
  RABBET_INLINE u32 swizzled(u32 rows, u32 i) const {
    const u32 row = row_ + i * step;
    return rows + row * box_row_bytes + (chunk_ ^ row % 8) * 16;
  }

  const GemmSource& source_;
  u32 chunk_, row_;
  Array<u32, Config::n / step> columns_;
  Array<Pixel, Config::m / step> corners_;
};

/// `a` and `b` are the warp's first rows in a stage.
template <class Config>
RABBET_INLINE void multiply_stage(typename Config::Tile& acc, u32 a, u32 b) {
  using T = typename Config::T;
  const auto load = [](u32 rows, u32 i, u32 part) {
    const Array<u32, 4> values = ldmatrix_x4<false>(matrix_row(rows + i * warp_rows * box_row_bytes, part));
    return is_same<T, f32> ? cvt_rna_tf32(values) : values;
  };
  UNROLL for (u32 part = 0; part < 4; ++part) {
    Array<Array<u32, 4>, Config::warp_m / warp_rows> left;
    UNROLL for (u32 i = 0; i < Config::warp_m / warp_rows; ++i) left[i] = load(a, i, part);
    UNROLL for (u32 j = 0; j < Config::warp_n / 16; ++j) {
      const Array<u32, 4> right = load(b, j, part);
      UNROLL for (u32 i = 0; i < Config::warp_m / 8; ++i) {
        auto& sums = acc[i / 2][2 * j + i % 2];
        if constexpr (sizeof(T) == 1)
          mma_m16n8k32(T(), sums, left[i / 2], right[i % 2], right[i % 2 + 2]);
        else if constexpr (is_same<T, f32>)
          mma_m16n8k8(sums, left[i / 2], right[i % 2], right[i % 2 + 2]);
        else
          mma_m16n8k16<T>(sums, left[i / 2], right[i % 2], right[i % 2 + 2]);
      }
    }
  }
}

/// The same in FP8, with a partial sum for each K tile.
template <class Config>
RABBET_INLINE void multiply_and_promote(typename Config::Tile& acc, u32 a, u32 b) {
  const auto load = [](u32 rows, u32 i) {
    Array<Array<u32, 4>, 4> parts;
    UNROLL for (u32 part = 0; part < 4; ++part) parts[part] =
        ldmatrix_x4<false>(matrix_row(rows + i * warp_rows * box_row_bytes, part));
    return parts;
  };
  Array<decltype(load(a, 0)), Config::warp_m / warp_rows> left;
  UNROLL for (u32 i = 0; i < Config::warp_m / warp_rows; ++i) left[i] = load(a, i);
  UNROLL for (u32 j = 0; j < Config::warp_n / 16; ++j) {
    const auto right = load(b, j);
    UNROLL for (u32 i = 0; i < Config::warp_m / 8; ++i) {
      Fragment partial{};
      UNROLL for (u32 part = 0; part < 4; ++part)
          mma_m16n8k32(typename Config::T(), partial, left[i / 2][part], right[part][i % 2], right[part][i % 2 + 2]);
      UNROLL for (int e = 0; e < 4; ++e) acc[i / 2][2 * j + i % 2][e] += partial[e];
    }
  }
}

/// The same in true f32: see codegen/device/split_f32.cuh.
template <class Config>
RABBET_INLINE void multiply_split_stage(typename Config::Tile& acc, u32 a, u32 b) {
  constexpr u32 m_tiles = Config::warp_m / warp_rows;
  Array<Array<SplitFragments, 2>, m_tiles> left;
  UNROLL for (u32 i = 0; i < 2 * m_tiles; ++i) left[i / 2][i % 2] =
      split_fragments(a + i / 2 * warp_rows * box_row_bytes, i % 2);
  UNROLL for (u32 j = 0; j < Config::warp_n / 8; ++j) {
    const u32 own = b + (8 * j + lane_index() % 8) * split_row_bytes + lane_index() / 8 * 16;
    Array<Array<u32, 4>, f32_parts> right;
    UNROLL for (int part = 0; part < f32_parts; ++part) right[part] = ldmatrix_x4<false>(own + part * 2 * split_k_tile);
    UNROLL for (u32 i = 0; i < m_tiles; ++i) {
      Fragment partial{};
      UNROLL for (int p = 0; p < 2 * split_products; ++p) {
        const Array<u32, 4>& parts = right[b_part(p / 2)];
        mma_m16n8k16<bf16>(partial, left[i][p % 2][a_part(p / 2)], parts[p % 2 * 2], parts[p % 2 * 2 + 1]);
      }
      UNROLL for (int e = 0; e < 4; ++e) acc[i][j][e] += partial[e];
    }
  }
}

/// Adds the slice's share of one GEMM. `on_started` runs while the first stages are on their way.
template <class Config, class Callback>
RABBET_INLINE void mma_mainloop(typename Config::Tile& acc, const GemmSource& source, TileCoord tile, u32 rows,
                                u32 columns, u32 shared, Callback on_started) {
  const u32 warp = uniform(warp_index()), slice = warp / Config::slice_warps;
  const u32 k_tiles = (source.k + Config::k_tile - 1) / Config::k_tile, ahead = (Config::stages - 1) * Config::slices;
  const auto stage_at = [&](u32 i) { return shared + (i * Config::slices + slice) * Config::stage_bytes; };
  const Loader<Config> loader(source, tile, rows, columns);
  const auto load = [&](u32 stage, u32 k_tile) {
    if (k_tile < k_tiles) loader.load_b(stage_at(stage), k_tile), loader.load_a(stage_at(stage), k_tile);
    cp_async_commit();
  };
  UNROLL for (u32 i = 0; i < Config::stages - 1; ++i) load(i, i * Config::slices + slice);
  on_started();

  u32 stage = 0, free_stage = Config::stages - 1;
  NO_UNROLL for (u32 k_tile = slice; k_tile < k_tiles; k_tile += Config::slices) {
    cp_async_wait<Config::stages - 2>();
    // Also, every warp is now done with the stage before.
    if constexpr (Config::slices == 1)
      __syncthreads();
    else if constexpr (Config::slice_warps == 1)
      __syncwarp();
    else
      bar_sync<Config::slice_warps>(1 + slice);
    load(free_stage, k_tile + ahead);
    const u32 a = stage_at(stage) + Config::first_row(warp) * box_row_bytes;
    const u32 b = stage_at(stage) + Config::a_bytes + Config::first_column(warp) * Config::b_row_bytes;
    if constexpr (Config::splits_f32)
      multiply_split_stage<Config>(acc, a, b);
    else if constexpr (needs_promotion<typename Config::T>)
      multiply_and_promote<Config>(acc, a, b);
    else
      multiply_stage<Config>(acc, a, b);
    free_stage = stage;
    stage = stage + 1 < Config::stages ? stage + 1 : 0;
  }
}
