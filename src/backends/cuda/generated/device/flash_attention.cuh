// Flash attention on mma.sync, for sm_80 and later. The scores never leave the registers.
//
// A block takes 64 queries of one head, 16 a warp, and walks the keys in double-buffered tiles of 64.
#pragma once

#include "backends/cuda/codegen/device/cp_async.cuh"
#include "backends/cuda/codegen/device/softmax.cuh"
#include "backends/cuda/generated/device/sizes.h"

template <int Columns>
struct SharedTile {
  static constexpr int k_tiles = (Columns + 15) / 16, chunks = 2 * k_tiles, row_bytes = attention_row_bytes(Columns),
                       bytes = attention_rows * row_bytes;
  u32 base;

  RABBET_INLINE u32 at(int row, int chunk) const { return base + row * row_bytes + chunk * 16; }

  template <class T>
  RABBET_INLINE void load(const T* matrix, Index stride, Index first, Index rows) const {
    UNROLL for (int i = 0; i < attention_rows * chunks / attention_threads; ++i) {
      const u32 place = i * attention_threads + threadIdx.x, row = place / chunks, chunk = place % chunks;
      const bool real = first + Index(row) < rows && 8 * chunk < Columns;
      cp_async<16>(at(row, chunk), real ? matrix + (first + Index(row)) * stride + 8 * chunk : matrix, real);
    }
  }
};

/// `Bias` is void if there is none. Operands have `Rank` leading axes, and then rows and columns.
template <class T, int Rank, int KeySize, int ValueSize, bool ZeroForNan, class Bias, Access BiasAccess,
          bool BiasIsAlike, bool BiasFills>
struct FlashAttention {
  IndexSpace<Rank + 1> blocks;
  Operand<const T, Rank + 2> q, k, v;
  Operand<T, Rank + 2> out;
  Operand<const Bias, Rank + 2> bias;
  i64 queries, keys;
  f32 scale;

  using KeyTile = SharedTile<KeySize>;
  using ValueTile = SharedTile<ValueSize>;

  struct Rows {
    Array<Fragment, ValueTile::chunks> output{};
    OnlineSoftmax<T, ZeroForNan> softmax;
  };

  RABBET_INLINE void operator()() const {
    extern __shared__ __align__(16) char shared[];
    const u32 base = __cvta_generic_to_shared(shared);
    const auto key_tile = [&](int stage) { return KeyTile{base + stage * (KeyTile::bytes + ValueTile::bytes)}; };
    const auto value_tile = [&](int stage) { return ValueTile{key_tile(stage).base + KeyTile::bytes}; };

    Coords<Rank + 1> at = blocks.coords(blockIdx.x);
    const Index first_query = at[Rank] * attention_rows;
    at[Rank] = 0;
    const int lane = lane_index(), warp_row = warp_index() * 16;
    const Index row = first_query + warp_row + lane / 4;
    const auto load_keys = [&](int stage, Index first) {
      key_tile(stage).load(k.data + k.offset(at), k.stride(Rank), first, keys);
      value_tile(stage).load(v.data + v.offset(at), v.stride(Rank), first, keys);
    };
    const auto wait_for_loads = [] {
      cp_async_commit();
      cp_async_wait<0>();
      __syncthreads();
    };

    // The queries pass through the second stage on their way to registers.
    key_tile(1).load(q.data + q.offset(at), q.stride(Rank), first_query, queries);
    load_keys(0, 0);
    wait_for_loads();
    Array<Array<u32, 4>, KeyTile::k_tiles> query;
    UNROLL for (int kt = 0; kt < KeyTile::k_tiles; ++kt) query[kt] =
        ldmatrix_x4<false>(key_tile(1).at(warp_row + lane % 16, 2 * kt + lane / 16));

    Rows rows;
    int stage = 0;
    for (Index first = 0; first < Index(keys); first += attention_rows, stage ^= 1) {
      wait_for_loads();  // and for every warp to be done with the other stage
      if (first + attention_rows < Index(keys)) load_keys(stage ^ 1, first + attention_rows);
      if (first_query + warp_row >= Index(queries)) continue;
      const auto attend = [&](int count) {
        TileBias<attention_rows, Bias, BiasAccess, BiasIsAlike, BiasFills> addends;
        addends.load(bias_lines(bias, bias.offset(at), row, queries, first), bias.stride(Rank + 1), count);
        Scores<attention_rows> scores = multiply_keys(query, key_tile(stage), count);
        const auto weights = rows.softmax.weigh(scores, scale, addends, first == 0, count, [&](Array<f32, 2> decay) {
          UNROLL for (int i = 0; i < 4 * ValueTile::chunks; ++i) rows.output[i / 4][i % 4] *= decay[i % 4 / 2];
        });
        multiply_values(rows, weights, value_tile(stage), count);
      };
      // Two calls, so that a whole tile knows its count and has no branches.
      if (first + attention_rows <= Index(keys))
        attend(attention_rows);
      else
        attend(Index(keys) - first);
    }
    store(rows, at, row);
  }

 private:
  RABBET_INLINE static Scores<attention_rows> multiply_keys(const Array<Array<u32, 4>, KeyTile::k_tiles>& query,
                                                            KeyTile tile, int count) {
    const int lane = lane_index();
    Scores<attention_rows> scores{};
    UNROLL for (int part = 0; part < attention_rows / 16; ++part) {
      if (16 * part >= count) break;
      UNROLL for (int kt = 0; kt < KeyTile::k_tiles; ++kt) {
        const auto b = ldmatrix_x4<false>(tile.at(16 * part + lane / 16 * 8 + lane % 8, 2 * kt + lane / 8 % 2));
        mma_m16n8k16<T>(scores[2 * part], query[kt], b[0], b[1]);
        mma_m16n8k16<T>(scores[2 * part + 1], query[kt], b[2], b[3]);
      }
    }
    return scores;
  }

  RABBET_INLINE static void multiply_values(Rows& rows, const Weights<attention_rows>& weights, ValueTile tile,
                                            int count) {
    const int lane = lane_index();
    UNROLL for (int part = 0; part < attention_rows / 16; ++part) {
      if (16 * part >= count) break;
      UNROLL for (int kt = 0; kt < ValueTile::k_tiles; ++kt) {
        const auto b = ldmatrix_x4<true>(tile.at(16 * part + lane % 16, 2 * kt + lane / 16));
        mma_m16n8k16<T>(rows.output[2 * kt], weights[part], b[0], b[1]);
        mma_m16n8k16<T>(rows.output[2 * kt + 1], weights[part], b[2], b[3]);
      }
    }
  }

  RABBET_INLINE void store(const Rows& rows, const Coords<Rank + 1>& at, Index row) const {
    UNROLL for (int half = 0; half < 2; ++half, row += 8) {
      const auto norm = rows.softmax.norm(half);
      if (row >= Index(queries)) continue;
      u32* line = reinterpret_cast<u32*>(out.data + out.offset(at) + row * out.stride(Rank)) + threadIdx.x % 4;
      UNROLL for (int i = 0; i < ValueSize / 8; ++i) {
        line[4 * i] = cvt_rn_x2<T>(norm(rows.output[i][2 * half]), norm(rows.output[i][2 * half + 1]));
      }
    }
  }
};
