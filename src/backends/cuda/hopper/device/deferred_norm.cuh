// A layer norm or an RMS norm between two GEMMs, with no pass of its own. The first GEMM's epilogue leaves each row's
// moments. The second multiplies the rows as they are, by weights that hold the gain, and its epilogue makes up for it:
//   norm(x) W + b = (x (gain W) - mean * sum(gain W)) / deviation + (shift W + b)
#pragma once

#include "backends/cuda/hopper/device/persistent.cuh"

/// (a - b) / 2 for two pairs, which cannot overflow.
template <class T>
RABBET_INLINE u32 half_difference(u32 a, u32 b) {
#define HALVE(type, half, minus_half)                                                \
  asm("{.reg .b32 t; fma.rn." type " t, %2, %4, %5; fma.rn." type " %0, %1, %3, t;}" \
      : "=r"(a)                                                                      \
      : "r"(a), "r"(b), "r"(half), "r"(minus_half), "r"(0))
  if constexpr (is_same<T, f16>)
    HALVE("f16x2", 0x38003800u, 0xb800b800u);
  else
    HALVE("bf16x2", 0x3f003f00u, 0xbf00bf00u);
#undef HALVE
  return a;
}

/// For the first GEMM, whose width is a multiple of 64. If the norm `Centres`, the squares are about the tile's mean.
template <bool Centres>
struct TakeMoments : NoNorm {
  RowMoments* moments;
  u32 parts, width;

  /// Of the results as they are stored. They are A fragments, so the squares are the diagonal of A times its transpose.
  /// Each row is first shifted by its first element, or a large mean would cancel its variance.
  template <class Config, class Results>
  RABBET_INLINE void measure(const Results& results, TileCoord first, u32 end_row) const {
    using T = typename Config::T;
    constexpr u32 subtiles = Config::n / box_columns, ones = is_same<T, f16> ? 0x3c003c00 : 0x3f803f80;
    const u32 own_row = lane_index() / 4, count = min(width - first.column, Config::n);
    UNROLL for (u32 m_tile = 0; m_tile < Config::m_tiles; ++m_tile) {
      Array<u32, 2> pivots;
      UNROLL for (u32 i = 0; i < 2; ++i) pivots[i] =
          __shfl_sync(~0u, results[m_tile * subtiles][0][i], 4 * own_row) % 0x10000 * 0x10001;
      Fragment sums{}, shifted{}, upper{}, lower{};
      UNROLL for (u32 i = 0; i < 4 * subtiles; ++i) {
        if (i / 4 * box_columns >= count) break;
        Array<u32, 4> a = results[m_tile * subtiles + i / 4][i % 4];
        if constexpr (Centres) {
          mma_m16n8k16<T>(sums, a, ones, ones);
          UNROLL for (u32 e = 0; e < 4; ++e) a[e] = half_difference<T>(a[e], pivots[e % 2]);
          mma_m16n8k16<T>(shifted, a, ones, ones);
        }
        mma_m16n8k16<T>(upper, a, a[0], a[2]);
        mma_m16n8k16<T>(lower, a, a[1], a[3]);
      }
      UNROLL for (u32 half = 0; half < 2; ++half) {
        const u32 row = first.row + m_tile * wgmma_m + 8 * half + own_row;
        const Fragment& products = half == 0 ? upper : lower;
        f32 squares = own_row % 2 ? products[2 * half + 1] : products[2 * half];
        if (Centres) squares = 4 * fmaf(-shifted[2 * half], __fdividef(shifted[2 * half], count), squares);
        if (lane_index() % 4 == own_row / 2 && row < end_row)
          moments[row * parts + first.column / Config::n] = {sums[2 * half], squares};
      }
    }
  }
};

/// The identity where there is no such vector.
template <int N, class U>
RABBET_INLINE Array<f32, N> vector_or(const U* values, u32 first, f32 identity) {
  if constexpr (is_same<U, void>) {
    Array<f32, N> same;
    UNROLL for (f32& value : same.elements) value = identity;
    return same;
  } else {
    return to_compute(load_vector<N>(values + first));
  }
}

/// For the second GEMM. If the norm's result `IsStored` for other readers, spare warps write it meanwhile.
template <class T, class Gain, class Shift, bool Centres, bool IsStored>
struct DeferredNorm : NoNorm {
  const NormParams<T, Gain, Shift>& p;
  const RowMoments* moments;
  T* stored;

  /// Starts the loads, which the mainloop hides. A ping-pong has time to wait for them, and no registers to hold them.
  template <class Config>
  RABBET_INLINE auto fetch(TileCoord first) const {
    UNROLL for (u32 box = 0; box < Config::n / box_columns; box += 2) asm volatile(
        "prefetch.global.L1 [%0];" ::"l"(terms_at<Config>(first, box + lane_index() / 16, lane_index() % 16 * 4)));
    Array<Parts, 2 * Config::m_tiles> parts;
    UNROLL for (u32 i = 0; i < 2 * Config::m_tiles; ++i) parts[i] =
        parts_at(first.row + i / 2 * wgmma_m + i % 2 * 8 + lane_index() / 4);
    if constexpr (Config::ping_pong)
      return rows_of(parts);
    else
      return parts;
  }

  template <class Config, class Fetched>
  RABBET_INLINE void apply(typename Config::Tile& acc, TileCoord first, const Fetched& fetched) const {
    const auto rows = rows_of(fetched);
    UNROLL for (u32 i = 0; i < Config::n / 2; i += 4) {
      const auto pair = load_vector<2>(terms_at<Config>(first, i / 32, i % 32 * 2 + lane_index() % 4 * 2));
      UNROLL for (u32 k = 0; k < 4 * Config::m_tiles; ++k) {
        const auto [sum, shift] = pair[k % 2];
        f32& value = acc[k / 4][i + k % 4];
        value = fmaf(value, rows[k / 2].factor, Centres ? fmaf(rows[k / 2].offset, sum, shift) : shift);
      }
    }
  }

  RABBET_INLINE void run_spare_warp(u32 warp) const {
    constexpr u32 warps = warpgroup_warps - 1, vector = 4, step = vector * warp_size, in_flight = 6;  // in 40 registers
    if (!IsStored) return;
    griddepcontrol_wait();
    NO_UNROLL for (u32 at = blockIdx.x * warps + warp; at < p.rows; at += gridDim.x * warps) {
      NO_UNROLL for (u32 begin = 0; begin < p.width; begin += in_flight * step) {
        const auto column = [&](u32 i) { return begin + i * step + vector * lane_index(); };
        Array<Array<T, vector>, in_flight> x{};
        UNROLL for (u32 i = 0; i < in_flight; ++i) {
          if (column(i) < p.width) x[i] = load_vector<vector>(p.source + at * p.width + column(i));
        }
        const Row row = row_of(parts_at(at));
        UNROLL for (u32 i = 0; i < in_flight; ++i) {
          if (column(i) >= p.width) break;
          auto y = to_compute(x[i]);
          const auto gain = vector_or<vector>(p.gain, column(i), 1), shift = vector_or<vector>(p.shift, column(i), 0);
          UNROLL for (u32 e = 0; e < vector; ++e) y[e] = fmaf(fmaf(y[e], row.factor, row.offset), gain[e], shift[e]);
          store_vector(stored + at * p.width + column(i), to_storage<T>(y));
        }
      }
    }
  }

 private:
  /// x * factor + offset is standard.
  struct Row {
    f32 factor, offset;
  };
  /// A lane's share of a row's moments. Four neighbours have them all.
  using Parts = Array<RowMoments, most_moment_parts / 4>;

  RABBET_INLINE const ColumnTerms* terms() const {
    return reinterpret_cast<const ColumnTerms*>(p.weights + p.columns * p.width);
  }

  template <class Config>
  RABBET_INLINE const ColumnTerms* terms_at(TileCoord first, u32 box, u32 column) const {
    const u32 begin = first.column + box * (Config::thirds ? p.columns / 3 : box_columns);
    return terms() + min(begin, p.columns - box_columns) + column;
  }

  RABBET_INLINE Parts parts_at(u32 row) const {
    Parts parts{};
    UNROLL for (u32 i = 0; i < most_moment_parts / 4; ++i) {
      const u32 part = 4 * i + lane_index() % 4;
      if (part < p.parts) parts[i] = moments[min(row, p.rows - 1) * p.parts + part];
    }
    return parts;
  }

  template <int Count>
  RABBET_INLINE static Array<Row, Count> rows_of(const Array<Row, Count>& rows) {
    return rows;
  }

  /// With the scale of the weights.
  template <int Count>
  RABBET_INLINE Array<Row, Count> rows_of(const Array<Parts, Count>& parts) const {
    const f32 scale = terms()[p.columns].sum;
    Array<Row, Count> rows;
    UNROLL for (u32 i = 0; i < Count; ++i) {
      const Row row = row_of(parts[i]);
      rows[i] = {row.factor * scale, row.offset * scale};
    }
    return rows;
  }

  RABBET_INLINE Row row_of(const Parts& parts) const {
    f32 sum = 0, squares = 0;
    UNROLL for (const RowMoments& part : parts.elements) sum += part.sum, squares += part.squares;
    const f32 mean = Centres ? warp_sum<4>(sum) * p.share : 0;
    UNROLL for (u32 i = 0; Centres && i < most_moment_parts / 4; ++i) {
      const f32 count = min(int(p.width - (4 * i + lane_index() % 4) * p.part_width), int(p.part_width));
      const f32 excess = fmaf(-count, mean, parts[i].sum);
      if (count > 0) squares = fmaf(excess, __fdividef(excess, count), squares);
    }
    const f32 variance = warp_sum<4>(squares) * p.share;
    // Only a constant row has so little, and there the factor would magnify the rounding of the sums.
    const f32 factor =
        Centres && variance <= 0x1p-40f * mean * mean ? 0 * rsqrtf(p.epsilon) : rsqrtf(variance + p.epsilon);
    return {factor, -mean * factor};
  }
};

/// Packs the weights, with a warp for each column. The first pass finds how large they get, and the second scales the
/// largest to about 2^14, so that neither a large nor a small gain takes them out of range.
template <class T, class Gain, class Shift, class Bias>
RABBET_INLINE void fold_norm(const NormParams<T, Gain, Shift>& p, const Bias* bias, T* folded, bool is_first_pass) {
  const u32 column = blockIdx.x * (blockDim.x / warp_size) + warp_index();
  auto* const terms = reinterpret_cast<ColumnTerms*>(folded + p.columns * p.width);
  f32* const magnitudes = reinterpret_cast<f32*>(terms + p.columns + 1);
  const auto weight = [&](u32 k) { return to_compute(p.weights[column * p.width + k]); };
  const auto gained = [&](u32 k) { return weight(k) * vector_or<1>(p.gain, k, 1)[0]; };

  f32 largest = 0x1p-60f;
  for (u32 i = lane_index(); i < (is_first_pass ? p.width : p.columns); i += warp_size) {
    const f32 magnitude = is_first_pass ? fabsf(gained(i)) : magnitudes[i];
    if (magnitude > largest && magnitude < infinity<f32>()) largest = magnitude;
  }
  largest = warp_reduce<warp_size>(largest, [](f32 a, f32 b) { return fmaxf(a, b); });
  if (is_first_pass) return void(magnitudes[column] = largest);

  const f32 scale = __uint_as_float(__float_as_uint(largest) & 0x7f800000) * 0x1p-14f;
  f32 sum = 0, shift = 0;
  for (u32 k = lane_index(); k < p.width; k += warp_size) {
    sum += to_compute(folded[column * p.width + k] = to_storage<T>(gained(k) / scale));
    if (!is_same<Shift, void>) shift += weight(k) * vector_or<1>(p.shift, k, 0)[0];
  }
  terms[column] = {warp_sum<warp_size>(sum), warp_sum<warp_size>(shift) + vector_or<1>(bias, column, 0)[0]};
  if (column == 0) terms[p.columns].sum = scale;
}
