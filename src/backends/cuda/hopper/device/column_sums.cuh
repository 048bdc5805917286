// Sums over all the rows of a GEMM's result, such as a batch norm's statistics, with no pass of their own.
// A warp reads each subtile back before it is stored, with two columns to a lane. All the tiles of a CTA lie in the
// same columns, so the sums stay in registers to the end.
#pragma once

#include "backends/cuda/hopper/device/persistent.cuh"

/// `work(pair, row, column)` gives the `Terms` pairs to add up. If it `Rewrites` the pair, that is stored in its place.
/// `prefetch(row, column)` asks for the other tensors that it streams.
template <class Config, u32 Terms, bool Rewrites, class Work, class Prefetch>
struct ColumnSums : NoNorm {
  static constexpr u32 boxes = Config::n / box_columns;

  Work work;
  Prefetch prefetch;
  f32* partials;  ///< By term, part and column.
  u32 m, n, parts;
  Array<Array<Array<f32, 2>, Terms>, boxes> totals{};

  template <class>
  RABBET_INLINE bool fetch(TileCoord first) const {
    for_each_piece<Config::m_tiles, Config::n>(first, [&](TileCoord at) {
      if (at.row < m && at.column < n) prefetch(at.row, at.column);
    });
    return false;
  }

  template <class Op>
  struct Staging : Op {
    ColumnSums& sums;
    RABBET_INLINE void on_staged(u32 buffer, TileCoord at, u32 box) const { sums.add(buffer, at, box); }
  };
  template <class Op>
  RABBET_INLINE Staging<Op> around(Op op) {
    return {op, *this};
  }

  /// The stages are free by now, and take the warps' sums.
  RABBET_INLINE void finish(u32 stages, u32 first_column, u32 part) const {
    constexpr u32 count = Terms * Config::n;
    static_assert(Config::warps * count * sizeof(f32) <= Config::stage_bytes);
    const auto place = [&](u32 warp, u32 i) { return stages + (warp * count + i) * u32(sizeof(f32)); };
    bar_sync<Config::warps>();
    UNROLL for (u32 i = 0; i < 2 * Terms * boxes; ++i) {
      const u32 term = i / 2 / boxes, box = i / 2 % boxes;
      st_shared(place(warp_index(), term * Config::n + box * box_columns + 2 * lane_index() + i % 2),
                __float_as_uint(totals[box][term][i % 2]));
    }
    bar_sync<Config::warps>();
    for (u32 i = threadIdx.x; i < count; i += Config::warps * warp_size) {
      f32 sum = 0;
      UNROLL for (u32 warp = 0; warp < Config::warps; ++warp) sum += __uint_as_float(ld_shared(place(warp, i)));
      const u32 column = first_column + i % Config::n;
      if (column < n) partials[(i / Config::n * parts + part) * n + column] = sum;
    }
  }

  RABBET_INLINE void add(u32 buffer, TileCoord at, u32 box) {
    using Pair = Array<typename Config::T, 2>;
    const u32 lane = lane_index(), column = min(at.column + 2 * lane, n - 2);
    const auto place = [&](u32 row) { return buffer + row * box_row_bytes + (lane / 4 ^ row % 8) * 16 + lane % 4 * 4; };
    __syncwarp();
    // In three loops, so that the work's loads can all go out together.
    Array<Pair, warp_rows> pairs;
    UNROLL for (u32 row = 0; row < warp_rows; ++row) pairs[row] = bits_as<Pair>(ld_shared(place(row)));
    UNROLL for (u32 row = 0; row < warp_rows; ++row) {
      const auto terms = work(pairs[row], at.row + row, column);
      UNROLL for (u32 i = 0; i < 2 * Terms; ++i) totals[box][i / 2][i % 2] += terms[i / 2][i % 2];
    }
    UNROLL for (u32 row = 0; Rewrites && row < warp_rows; ++row) st_shared(place(row), bits_as<u32>(pairs[row]));
  }

 private:
  RABBET_INLINE static u32 ld_shared(u32 address) {
    u32 word;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
    return word;
  }
  RABBET_INLINE static void st_shared(u32 address, u32 word) {
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
  }
};

template <class Config, u32 Terms, bool Rewrites, class Work, class Prefetch>
RABBET_INLINE ColumnSums<Config, Terms, Rewrites, Work, Prefetch> column_sums(Work work, Prefetch prefetch,
                                                                              f32* partials, u32 m, u32 n, u32 parts) {
  return {{}, work, prefetch, partials, m, n, parts};
}
