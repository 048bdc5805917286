// softmax(q k^T * scale + bias) v in one pass, for sm_80 and later. The scores never leave the registers.
//
// A block takes 64 queries of one head, 16 a warp, and walks the keys in tiles of 64, loading the next while it works
// on this one. Each row keeps a running maximum and sum, and its output is rescaled when the maximum grows.
#pragma once

#include "backends/cuda/generated/device/warp_mma.cuh"

constexpr int attention_threads = 128, tile_rows = 64;

/// Over the four lanes that share a row.
template <class Op>
RABBET_INLINE f32 across_row(f32 x) {
  x = Op::apply(x, __shfl_xor_sync(~0u, x, 1));
  return Op::apply(x, __shfl_xor_sync(~0u, x, 2));
}

/// 64 rows in shared memory, padded with zeros to a multiple of 16 columns. 16 more bytes a row spread them over the
/// banks.
template <int Columns>
struct SharedTile {
  static constexpr int steps = (Columns + 15) / 16, chunks = 2 * steps, row_bytes = 16 * chunks + 16,
                       bytes = tile_rows * row_bytes;
  u32 base;

  RABBET_INLINE u32 at(int row, int chunk) const { return base + row * row_bytes + chunk * 16; }

  template <class T>
  RABBET_INLINE void load(const T* matrix, Index stride, Index first, Index rows) const {
    UNROLL for (int i = 0; i < tile_rows * chunks / attention_threads; ++i) {
      const u32 place = i * attention_threads + threadIdx.x, row = place / chunks, chunk = place % chunks;
      const bool real = first + Index(row) < rows && 8 * chunk < Columns;
      copy_async(at(row, chunk), real ? matrix + (first + Index(row)) * stride + 8 * chunk : matrix, real);
    }
  }
};

/// `Bias` is void if there is none. Operands have `Rank` leading axes, and then rows and columns.
template <class T, class Bias, int Rank, int KeySize, int ValueSize, bool ZeroForNan>
struct Attention {
  Box<Rank + 1> blocks;
  Operand<const T, Rank + 2> q, k, v;
  Operand<T, Rank + 2> out;
  Operand<const Bias, Rank + 2> bias;
  i64 queries, keys;
  Immediate<f32> scale;

  using KeyTile = SharedTile<KeySize>;
  using ValueTile = SharedTile<ValueSize>;
  using Scores = Pack<Fragment, tile_rows / 8>;

  struct Rows {
    Pack<Fragment, ValueTile::chunks> output{};
    f32 largest[2] = {lowest<f32>(), lowest<f32>()};
    f32 total[2] = {};  ///< Of this lane's columns.
  };

  RABBET_INLINE void operator()() const {
    extern __shared__ __align__(16) char shared[];
    const u32 base = __cvta_generic_to_shared(shared);
    const auto key_tile = [&](int stage) { return KeyTile{base + stage * (KeyTile::bytes + ValueTile::bytes)}; };
    const auto value_tile = [&](int stage) { return ValueTile{key_tile(stage).base + KeyTile::bytes}; };

    Coords<Rank + 1> at = blocks.coords(blockIdx.x);
    const Index first_query = at[Rank] * tile_rows;
    at[Rank] = 0;
    const int lane = threadIdx.x % warp_size, warp_row = threadIdx.x / warp_size * 16;
    const Index row = first_query + warp_row + lane / 4;
    const auto load_keys = [&](int stage, Index first) {
      key_tile(stage).load(k.data + k.offset(at), k.stride(Rank), first, keys);
      value_tile(stage).load(v.data + v.offset(at), v.stride(Rank), first, keys);
    };
    const auto wait_for_loads = [] {
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncthreads();
    };

    // The queries pass through the second stage on their way to registers.
    key_tile(1).load(q.data + q.offset(at), q.stride(Rank), first_query, queries);
    load_keys(0, 0);
    wait_for_loads();
    Pack<Pack<u32, 4>, KeyTile::steps> query;
    UNROLL for (int step = 0; step < KeyTile::steps; ++step) query[step] =
        load_matrices<false>(key_tile(1).at(warp_row + lane % 16, 2 * step + lane / 16));

    Rows rows;
    int stage = 0;
    for (Index first = 0; first < Index(keys); first += tile_rows, stage ^= 1) {
      wait_for_loads();  // and for every warp to be done with the other stage
      if (first + tile_rows < Index(keys)) load_keys(stage ^ 1, first + tile_rows);
      if (first_query + warp_row >= Index(queries)) continue;
      const auto attend = [&](int count) {
        Scores scores = multiply_keys(query, key_tile(stage), count);
        finish_scores(scores, at, row, first, count);
        update_softmax(rows, scores);
        multiply_values(rows, scores, value_tile(stage), count);
      };
      // Two calls, so that a whole tile knows its count and has no branches.
      if (first + tile_rows <= Index(keys))
        attend(tile_rows);
      else
        attend(Index(keys) - first);
    }
    store(rows, at, row);
  }

 private:
  RABBET_INLINE static Scores multiply_keys(const Pack<Pack<u32, 4>, KeyTile::steps>& query, KeyTile tile, int count) {
    const int lane = threadIdx.x % warp_size;
    Scores scores{};
    UNROLL for (int part = 0; part < tile_rows / 16; ++part) {
      if (16 * part >= count) break;
      UNROLL for (int step = 0; step < KeyTile::steps; ++step) {
        const auto b = load_matrices<false>(tile.at(16 * part + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
        multiply<T>(scores[2 * part], query[step], b[0], b[1]);
        multiply<T>(scores[2 * part + 1], query[step], b[2], b[3]);
      }
    }
    return scores;
  }

  /// Scales them, adds the bias, and masks the keys that do not exist.
  RABBET_INLINE void finish_scores(Scores& scores, const Coords<Rank + 1>& at, Index row, Index first,
                                   int count) const {
    UNROLL for (int i = 0; i < tile_rows / 2; ++i) {
      const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      f32& score = scores[i / 4][i % 4];
      score *= scale.value;
      if constexpr (!is_same<Bias, void>) {
        const Bias* line =
            bias.data + bias.offset(at) + min(row + i % 4 / 2 * 8, Index(queries) - 1) * bias.stride(Rank);
        if (count == tile_rows || column < count) score += widen(line[(first + column) * bias.stride(Rank + 1)]);
      }
      if (count < tile_rows && column >= count) score = lowest<f32>();
    }
  }

  /// Turns scores into weights, relative to each row's largest score so far.
  RABBET_INLINE static void update_softmax(Rows& rows, Scores& scores) {
    UNROLL for (int half = 0; half < 2; ++half) {
      f32 largest = rows.largest[half];
      UNROLL for (Fragment& part : scores.lanes) largest =
          greater(largest, greater(part[2 * half], part[2 * half + 1]));
      largest = across_row<maximum_op>(largest);
      const f32 shift = largest == lowest<f32>() ? 0 : largest;  // all masked so far is not yet NaN
      const f32 decay = quick_exp2(log2_e * (rows.largest[half] - shift));
      rows.largest[half] = largest;
      rows.total[half] *= decay;
      UNROLL for (int i = 2 * half; i < 2 * half + 2; ++i) {
        UNROLL for (Fragment& part : rows.output.lanes) part[i] *= decay;
        UNROLL for (Fragment& part : scores.lanes) rows.total[half] += part[i] = quick_exp2(log2_e * (part[i] - shift));
      }
    }
  }

  /// Two result fragments side by side have just the layout of a left operand.
  RABBET_INLINE static void multiply_values(Rows& rows, const Scores& weights, ValueTile tile, int count) {
    const int lane = threadIdx.x % warp_size;
    UNROLL for (int part = 0; part < tile_rows / 16; ++part) {
      if (16 * part >= count) break;
      Pack<u32, 4> a;
      UNROLL for (int i = 0; i < 4; ++i) a[i] =
          narrow_pair<T>(weights[2 * part + i / 2][i % 2 * 2], weights[2 * part + i / 2][i % 2 * 2 + 1]);
      UNROLL for (int step = 0; step < ValueTile::steps; ++step) {
        const auto b = load_matrices<true>(tile.at(16 * part + lane % 16, 2 * step + lane / 16));
        multiply<T>(rows.output[2 * step], a, b[0], b[1]);
        multiply<T>(rows.output[2 * step + 1], a, b[2], b[3]);
      }
    }
  }

  RABBET_INLINE void store(const Rows& rows, const Coords<Rank + 1>& at, Index row) const {
    UNROLL for (int half = 0; half < 2; ++half, row += 8) {
      const f32 total = across_row<add_op>(rows.total[half]), inverse = 1 / total;
      if (row >= Index(queries)) continue;
      u32* line = reinterpret_cast<u32*>(out.data + out.offset(at) + row * out.stride(Rank)) + threadIdx.x % 4;
      UNROLL for (int i = 0; i < ValueSize / 8; ++i) {
        const u32 pair = narrow_pair<T>(rows.output[i][2 * half] * inverse, rows.output[i][2 * half + 1] * inverse);
        line[4 * i] = ZeroForNan && !(total > 0) ? 0 : pair;
      }
    }
  }
};
