// The epilogue: from accumulators to memory. Each warp stores its own rows, so it needs no barrier between warps.
#pragma once

#include "backends/cuda/codegen/device/gemm_epilogue.cuh"
#include "backends/cuda/hopper/device/pipeline.cuh"

/// A warp's stores, in subtiles of 16 rows by 128 bytes. Each passes through one of its `Buffers`, where it
/// takes the place of its residual. With twice as many, residuals lie apart, and the next tile's come during this one's
/// arithmetic. A lane has `Run` adjacent columns, which make a word: see codes.cuh.
template <class T, class Epilogue, u32 MTiles, u32 N, u32 Buffers, u32 Run>
class EpilogueStore {
 public:
  static constexpr u32 width = 32 * Run, subtiles_n = N / width, subtiles = MTiles * subtiles_n;
  static constexpr bool loads_ahead = Epilogue::has_residual && Buffers == 2 * subtiles;
  /// Four A fragments for another GEMM, as it happens.
  using Subtile = Array<Array<u32, 4>, box_columns / mma_k>;

  RABBET_INLINE EpilogueStore(const Epilogue& epilogue, u32 buffers, Mbarrier mbarrier)
      : epilogue_(epilogue), buffers_(buffers), mbarrier_(mbarrier) {
    static_assert(Epilogue::has_residual ? Buffers == subtiles || loads_ahead
                                         : Buffers == 0 || subtiles % Buffers == 0);
    if (!elect_sync()) return;
    if (Epilogue::mode == StoreMode::tma) prefetch_tensormap(epilogue.result_map);
    if (Epilogue::has_residual) prefetch_tensormap(epilogue.residual_map);
  }

  /// Shared memory must outlive the stores that read it.
  RABBET_INLINE ~EpilogueStore() {
    if ((Epilogue::mode == StoreMode::tma || Epilogue::mode == StoreMode::bulk) && elect_sync())
      cp_async_bulk_wait_read<0>();
  }

  /// `first` is the warp's first element of a tile, here and below.
  RABBET_INLINE void load_residual(TileCoord first) const {
    if (!Epilogue::has_residual) return;
    if (Epilogue::mode != StoreMode::tma) __syncwarp();
    if (elect_sync()) {
      if (!loads_ahead) cp_async_bulk_wait_read<0>();
      mbarrier_.arrive_expect_tx(subtiles * subtile_bytes);
      UNROLL for (u32 c = 0; c < subtiles; ++c)
          cp_async_bulk_tensor(residual_buffer(c), epilogue_.residual_map, coord(first, c), mbarrier_);
    }
    __syncwarp();
  }

  RABBET_INLINE void prefetch_residual(TileCoord first) const {
    if (Epilogue::has_residual && elect_sync()) {
      UNROLL for (u32 c = 0; c < subtiles; ++c) cp_async_bulk_prefetch_tensor(epilogue_.residual_map, coord(first, c));
    }
    __syncwarp();
  }

  /// Returns the results too, if they have the operands' type. If it `loads_ahead`, it does so for any `next` tile.
  template <class Op>
  RABBET_INLINE Array<Subtile, subtiles> run(Op op, const Array<Array<Sum<T>, N / 2>, MTiles>& acc, TileCoord first,
                                             bool has_next = false, TileCoord next = {}) {
    if (Epilogue::has_residual) mbarrier_.wait(phase_);
    phase_ ^= 1;
    if constexpr (Epilogue::mode == StoreMode::bulk) {
      if (elect_sync()) cp_async_bulk_wait_read<0>();
      __syncwarp();
    }
    Array<Subtile, subtiles> results{};
    if constexpr (loads_ahead) {
      UNROLL for (u32 c = 0; c < subtiles; ++c) results[c] = residual(c);
      fence_proxy_async();
      __syncwarp();
      if (has_next) load_residual(next);
    }
    UNROLL for (u32 c = 0; c < subtiles; ++c) {
      const TileCoord at = coord(first, c);
      if (epilogue_.holds(at))
        results[c] = run_subtile(op, &acc[c / subtiles_n][c % subtiles_n * width / 2], at, c, results[c]);
      if (Epilogue::mode == StoreMode::tma && elect_sync())
        cp_async_bulk_commit();  // even an empty one, since they are counted
      if (Epilogue::mode == StoreMode::bulk && c % subtiles_n == subtiles_n - 1)
        store_bulk(c / subtiles_n, coord(first, c / subtiles_n * subtiles_n));
    }
    return results;
  }

 private:
  static constexpr u32 result_buffers = loads_ahead ? subtiles : Buffers > 0 ? Buffers : 1;

  RABBET_INLINE u32 buffer(u32 c) const { return buffers_ + c % result_buffers * subtile_bytes; }
  RABBET_INLINE u32 residual_buffer(u32 c) const { return buffer(c) + loads_ahead * subtiles * subtile_bytes; }
  RABBET_INLINE static TileCoord coord(TileCoord first, u32 c) {
    return {first.batch, first.row + c / subtiles_n * wgmma_m, first.column + c % subtiles_n * width};
  }

  /// An M tile's rows lie in its subtiles' buffers as they do in memory.
  RABBET_INLINE void store_bulk(u32 m_tile, TileCoord at) const {
    fence_proxy_async();
    __syncwarp();
    if (!epilogue_.holds(at) || !elect_sync()) return;
    const u32 columns = epilogue_.n, rows = min(epilogue_.m - at.row, u32(warp_rows));
    cp_async_bulk(epilogue_.result.data + epilogue_.flat_row(at) * columns, buffer(m_tile * subtiles_n),
                  rows * columns * sizeof(T));
    cp_async_bulk_commit();
  }

  RABBET_INLINE void wait_for_buffer() const {
    if (elect_sync()) cp_async_bulk_wait_read<result_buffers - 1>();
    __syncwarp();
  }

  RABBET_INLINE Subtile residual(u32 c) const {
    Subtile subtile;
    UNROLL for (u32 j = 0; j < 4; ++j) subtile[j] = ldmatrix_x4<false>(matrix_row(residual_buffer(c), j));
    return subtile;
  }

  /// `subtile` is the residual, if that was loaded ahead.
  template <class Op>
  RABBET_INLINE Subtile run_subtile(Op op, const Sum<T>* acc, TileCoord at, u32 c, Subtile subtile) const {
    // What the operation loads for codes cannot move ahead of a store, so those come last. With a residual that would
    // spill.
    constexpr bool by_tma = Epilogue::mode == StoreMode::tma, stores_last = sizeof(T) == 1 && !Epilogue::has_residual;
    constexpr bool replaces_residual = Epilogue::has_residual && !loads_ahead;
    const u32 lane = lane_index();
    if constexpr (replaces_residual)
      subtile = residual(c);
    else if constexpr (by_tma && !stores_last)
      wait_for_buffer();
    UNROLL for (u32 j = 0; j < 4; ++j) {
      UNROLL for (u32 i = 0; i < 4; ++i) {
        const u32 run = 2 * j + i / 2;
        const TileCoord spot{at.batch, at.row + i % 2 * 8 + lane / 4, at.column + (4 * run + lane % 4) * Run};
        Array<Sum<T>, Run> sums;
        UNROLL for (u32 e = 0; e < Run; ++e) sums[e] = acc[2 * Run * run + e / 2 * 4 + i % 2 * 2 + e % 2];
        Array<typename Epilogue::Residual, Run> residual{};
        if constexpr (Epilogue::has_residual) residual = bits_as<decltype(residual)>(subtile[j][i]);
        const auto values = epilogue_.apply(op, sums, spot, residual);
        if constexpr (sizeof values == sizeof(u32)) subtile[j][i] = bits_as<u32>(values);
        if constexpr (Epilogue::mode == StoreMode::pairs || Epilogue::mode == StoreMode::scalar)
          epilogue_.store(spot, values);
      }
      if constexpr (by_tma && !stores_last) stmatrix_x4(matrix_row(buffer(c), j), subtile[j]);
      if (Epilogue::mode == StoreMode::bulk && at.column + 16 * j < epilogue_.n) {
        const u32 element = lane % 16 * epilogue_.n + at.column + 16 * j + lane / 16 * 8;
        stmatrix_x4(buffer(c / subtiles_n * subtiles_n) + element * sizeof(T), subtile[j]);
      }
    }
    if constexpr (by_tma && stores_last) {
      wait_for_buffer();
      UNROLL for (u32 j = 0; j < 4; ++j) stmatrix_x4(matrix_row(buffer(c), j), subtile[j]);
    }
    if constexpr (requires { op.on_staged(0, at, 0); }) op.on_staged(buffer(c), at, c % subtiles_n);
    if constexpr (by_tma) {
      fence_proxy_async();
      __syncwarp();
      if (elect_sync()) cp_async_bulk_tensor_store(epilogue_.result_map, at, buffer(c));
    }
    return subtile;
  }

  const Epilogue& epilogue_;
  u32 buffers_;
  Mbarrier mbarrier_;
  u32 phase_ = 0;
};

/// Shares a warp's part of a tile among its lanes, in pieces of 32 columns.
template <u32 MTiles, u32 N, class Visit>
RABBET_INLINE void for_each_piece(TileCoord first, Visit visit) {
  UNROLL for (u32 i = 0; i < MTiles * N / box_columns; ++i) {
    visit(TileCoord{first.batch, first.row + i % MTiles * wgmma_m + lane_index() / 2,
                    first.column + i / MTiles * box_columns + lane_index() % 2 * 32});
  }
}

/// Brings a warp's residuals into the L2 cache.
template <u32 MTiles, u32 N, class Epilogue>
RABBET_INLINE void prefetch_rows(const Epilogue& epilogue, TileCoord first) {
  for_each_piece<MTiles, N>(first, [&](TileCoord at) {
    if (epilogue.holds(at)) prefetch_l2(epilogue.residual_address(at));
  });
}

/// A warp's stores with no shared memory, in units of 8 rows by 16 columns, which fill whole sectors. Residuals come
/// into registers so many units `Ahead`, and the first of them during the mainloop.
template <class T, class Epilogue, u32 MTiles, u32 N, u32 Ahead>
class DirectStore {
 public:
  /// Four A fragments in TF32, for weights that `permute_weights` has packed.
  using Subtile = Array<Array<u32, 4>, 4>;
  static constexpr bool loads_ahead = false;

  RABBET_INLINE explicit DirectStore(const Epilogue& epilogue) : epilogue_(epilogue) {}

  RABBET_INLINE void load_residual(TileCoord first) {
    if (Ahead < units) prefetch_residual(first);
    UNROLL for (u32 i = 0; i < Ahead; ++i) residuals_[i] = epilogue_.template residual_at<4>(place(first, i));
  }

  RABBET_INLINE void prefetch_residual(TileCoord first) const {
    if constexpr (Epilogue::has_residual) prefetch_rows<MTiles, N>(epilogue_, first);
  }

  /// Returns the first M tile's results too, if they are f32.
  template <class Op>
  RABBET_INLINE auto run(Op op, const Array<Accumulators<N>, MTiles>& acc, TileCoord first) {
    Array<Subtile, N * sizeof(T) / box_row_bytes> results{};
    UNROLL for (u32 i = 0; i < units; ++i) {
      const f32* sums = &acc[m_tile_of(i)][column_of(i) / 2 + i % 2 * 2];
      const auto four = made_adjacent(Array<f32, 4>{sums[0], sums[1], sums[4], sums[5]});
      const auto values = epilogue_.apply(op, four, place(first, i), residuals_[i % Ahead]);
      epilogue_.store(place(first, i), values);
      if (i + Ahead < units) residuals_[i % Ahead] = epilogue_.template residual_at<4>(place(first, i + Ahead));
      if constexpr (is_same<T, f32> && is_same<decltype(values), const Array<f32, 4>>) {
        const Array<u32, 4> rounded = cvt_rna_tf32(bits_as<Array<u32, 4>>(values));
        UNROLL for (u32 e = 0; e < 4; ++e)
            results[column_of(i) / 32][column_of(i) % 32 / 8 + e / 2][i % 2 + e % 2 * 2] = rounded[e];
      }
    }
    return results;
  }

 private:
  static constexpr u32 units = MTiles * N / 8;

  RABBET_INLINE static u32 m_tile_of(u32 unit) { return unit / (N / 8); }
  RABBET_INLINE static u32 column_of(u32 unit) { return unit % (N / 8) / 2 * 16; }
  RABBET_INLINE static TileCoord place(TileCoord first, u32 unit) {
    return {first.batch, first.row + m_tile_of(unit) * wgmma_m + unit % 2 * 8 + lane_index() / 4,
            first.column + column_of(unit) + adjacent_column()};
  }

  const Epilogue& epilogue_;
  Array<Array<T, 4>, Ahead> residuals_;
};

template <class Epilogue, u32 MTiles, u32 N, u32 Run, u32 Ahead>
class RunStore;

/// A warp's store, for tiles `N` wide. A direct one has no `Buffers`, and takes that count for its residuals.
template <class Config, u32 N, u32 Buffers, u32 Run = Config::run, class Epilogue>
RABBET_INLINE auto store_for(const Epilogue& epilogue, u32 buffers, Mbarrier mbarrier) {
  using T = typename Config::T;
  if constexpr (sizeof(T) == 1 && Epilogue::mode != StoreMode::tma && Epilogue::mode != StoreMode::none)
    return RunStore<Epilogue, Config::m_tiles, N, Run, (Buffers > 0 ? Buffers : 1)>(epilogue);
  else if constexpr (is_same<T, f32> || Epilogue::mode == StoreMode::vector)
    return DirectStore<T, Epilogue, Config::m_tiles, N, (Buffers > 0 ? Buffers : 1)>(epilogue);
  else
    return EpilogueStore<T, Epilogue, Config::m_tiles, N, Buffers, Run>(epilogue, buffers, mbarrier);
}
