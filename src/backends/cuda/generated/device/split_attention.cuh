// Flash attention in f32, on mma.sync: see codegen/device/split_f32.cuh. For TF32 there are two parts, not three.
//
// A block takes 16 queries of one head for each warp. Each tile of keys and values is split once, on its way into
// shared memory, and the weights are split in the registers.
#pragma once

#include "backends/cuda/codegen/device/softmax.cuh"
#include "backends/cuda/codegen/device/split_f32.cuh"
#include "backends/cuda/generated/device/sizes.h"

/// `Bias` is void if there is none. Operands have `Rank` leading axes, and then rows and columns.
template <int Parts, int Warps, int Keys, int Rank, int KeySize, int ValueSize, bool ZeroForNan, class Bias,
          Access BiasAccess, bool BiasIsAlike, bool BiasFills>
struct SplitAttention {
  IndexSpace<Rank + 1> blocks;
  Operand<const f32, Rank + 2> q, k, v;
  Operand<f32, Rank + 2> out;
  Operand<const Bias, Rank + 2> bias;
  i64 queries, keys;
  f32 scale;

  RABBET_INLINE void operator()() const {
    extern __shared__ __align__(16) char shared[];
    const Planes<KeySize> key_planes{shared};
    const Planes<ValueSize> value_planes{shared + Planes<KeySize>::bytes};
    Coords<Rank + 1> at = blocks.coords(blockIdx.x);
    const Index first_row = (at[Rank] * Warps + warp_index()) * warp_rows, row = first_row + lane_index() / 4;
    at[Rank] = 0;
    const auto query = load_query(q.data + q.offset(at), row);

    Array<Fragment, 2 * value_tiles> output{};
    OnlineSoftmax<f32, false> softmax;
    const auto load_keys = [&](Index first) {
      return key_planes.load(k.data + k.offset(at), k.stride(Rank), first, keys);
    };
    const auto load_values = [&](Index first) {
      return value_planes.load(v.data + v.offset(at), v.stride(Rank), first, keys);
    };
    auto key_share = load_keys(0);
    auto value_share = load_values(0);
    for (Index first = 0; first < Index(keys); first += Keys) {
      __syncthreads();  // every warp is done with the last tile
      key_planes.store(key_share);
      value_planes.store(value_share);
      __syncthreads();
      // The next tile is loaded meanwhile, where there are registers to hold it.
      constexpr bool loads_ahead = KeySize + ValueSize <= 128;
      const auto load_next = [&] { key_share = load_keys(first + Keys), value_share = load_values(first + Keys); };
      if (loads_ahead || first_row >= Index(queries)) load_next();
      if (first_row >= Index(queries)) continue;
      const int count = min(Index(keys) - first, Index(Keys));
      Addends addends;
      addends.load(bias_lines(bias, bias.offset(at), row, queries, first), bias.stride(Rank + 1), count);
      Scores<Keys> scores = multiply_keys(query, key_planes);
      const Scores<Keys> weights = softmax.weigh(scores, scale, addends, first == 0, count, [&](Array<f32, 2> decay) {
        UNROLL for (int i = 0; i < 8 * value_tiles; ++i) output[i / 4][i % 4] *= decay[i % 4 / 2];
      });
      multiply_values(output, weights, value_planes);
      if (!loads_ahead) load_next();
    }

    u32 spoiled = 0;  // a bit for each of the warp's rows
    UNROLL for (int half = 0; half < 2; ++half) {
      const f32 factor = softmax.norm(half).factor;
      const bool exists = row + 8 * half < Index(queries);
      f32* const line = out.data + out.offset(at) + (row + 8 * half) * out.stride(Rank) + lane_index() % 4 * 2;
      f32 probe = 0;
      UNROLL for (int i = 0; i < ValueSize / 8; ++i) {
        const Array<f32, 2> pair{output[i][2 * half] * factor * (1 / split_scale),
                                 output[i][2 * half + 1] * factor * (1 / split_scale)};
        probe = fmaf(pair[0], 0, fmaf(pair[1], 0, probe));
        if (exists) store_vector(line + 8 * i, pair);
      }
      if (exists && is_nan(probe)) spoiled |= 1u << (8 * half + lane_index() / 4);
    }
    spoiled = warp_reduce<warp_size>(spoiled, [](u32 a, u32 b) { return a | b; });
    __syncwarp();
    NO_UNROLL for (int i = 0; spoiled >> i != 0; ++i) {
      if (spoiled >> i & 1) attend_plainly(at, first_row + i);
    }
  }

 private:
  static constexpr int threads = Warps * warp_size, key_tiles = (KeySize + 15) / 16,
                       value_tiles = (ValueSize + 15) / 16;
  static constexpr int first_product = Parts == f32_parts ? 0 : 3;
  using Addends = TileBias<Keys, Bias, BiasAccess, BiasIsAlike, BiasFills>;
  using Fragments = Array<Array<u32, 4>, Parts>;

  /// A tile of keys or values in shared memory, as a matrix of bf16 for each part.
  template <int Columns>
  struct Planes {
    static constexpr int vectors = (Columns + 15) / 16 * 4, row_bytes = attention_row_bytes(Columns);
    static constexpr int bytes = Parts * Keys * row_bytes, own = (Keys * vectors + threads - 1) / threads;
    using Share = Array<Array<f32, 4>, own>;
    char* base;

    RABBET_INLINE static Share load(const f32* matrix, Index stride, Index first, Index rows) {
      Share share{};
      UNROLL for (int i = 0; i < own; ++i) {
        const int place = i * threads + threadIdx.x, row = place / vectors, column = place % vectors * 4;
        if (row < Keys && first + row < rows && column < Columns)
          share[i] = load_vector<4>(matrix + (first + row) * stride + column);
      }
      return share;
    }

    RABBET_INLINE void store(const Share& share) const {
      UNROLL for (int i = 0; i < own; ++i) {
        const int place = i * threads + threadIdx.x, row = place / vectors;
        const auto low = split_pair<Parts>(share[i][0] * split_scale, share[i][1] * split_scale);
        const auto high = split_pair<Parts>(share[i][2] * split_scale, share[i][3] * split_scale);
        UNROLL for (int part = 0; part < Parts && row < Keys; ++part)
            store_vector(reinterpret_cast<u32*>(base + (part * Keys + row) * row_bytes + place % vectors * 8),
                         Array<u32, 2>{low[part], high[part]});
      }
    }

    template <bool Transposed>
    RABBET_INLINE Fragments fragments(int row, int chunk) const {
      Fragments all;
      UNROLL for (int part = 0; part < Parts; ++part) all[part] =
          ldmatrix_x4<Transposed>(__cvta_generic_to_shared(base) + (part * Keys + row) * row_bytes + chunk * 16);
      return all;
    }
  };

  RABBET_INLINE Array<Fragments, key_tiles> load_query(const f32* matrix, Index row) const {
    Array<Fragments, key_tiles> query;
    UNROLL for (int i = 0; i < 4 * key_tiles; ++i) {
      const f32* line = matrix + min(row + i % 2 * 8, Index(queries) - 1) * q.stride(Rank);
      const auto pair = i / 2 * 8 < KeySize ? load_vector<2>(line + i / 2 * 8 + lane_index() % 4 * 2) : Array<f32, 2>{};
      const auto parts = split_pair<Parts>(pair[0] * split_scale, pair[1] * split_scale);
      UNROLL for (int part = 0; part < Parts; ++part) query[i / 4][part][i % 4] = parts[part];
    }
    return query;
  }

  /// Adds to 16 columns. The leading products have sums of their own, which they can make without truncation.
  RABBET_INLINE static void multiply(Array<Fragment, 4>& sums, const Fragments& a, const Fragments& b) {
    UNROLL for (int i = 2 * first_product; i < 2 * split_products; ++i) {
      const Array<u32, 4>& right = b[b_part(i / 2)];
      mma_m16n8k16<bf16>(sums[(i / 2 == split_products - 1 ? 2 : 0) + i % 2], a[a_part(i / 2)], right[i % 2 * 2],
                         right[i % 2 * 2 + 1]);
    }
  }

  RABBET_INLINE static Scores<Keys> multiply_keys(const Array<Fragments, key_tiles>& query, Planes<KeySize> planes) {
    const int lane = lane_index();
    Scores<Keys> scores;
    UNROLL for (int run = 0; run < Keys / 16; ++run) {
      Array<Fragment, 4> sums{};
      UNROLL for (int kt = 0; kt < key_tiles; ++kt)
          multiply(sums, query[kt],
                   planes.template fragments<false>(16 * run + lane / 16 * 8 + lane % 8, 2 * kt + lane / 8 % 2));
      UNROLL for (int i = 0; i < 8; ++i) {
        const f32 sum = sums[i / 4][i % 4] + sums[2 + i / 4][i % 4];
        scores[2 * run + i / 4][i % 4] = fmaf(sum, split_unscale, sum * 0);  // minus infinity may be an overflow too
      }
    }
    return scores;
  }

  RABBET_INLINE static void multiply_values(Array<Fragment, 2 * value_tiles>& output, const Scores<Keys>& weights,
                                            Planes<ValueSize> planes) {
    const int lane = lane_index();
    Array<Fragments, Keys / 16> left;
    UNROLL for (int i = 0; i < Keys / 4; ++i) {
      const auto parts = split_pair<Parts>(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
      UNROLL for (int part = 0; part < Parts; ++part) left[i / 4][part][i % 4] = parts[part];
    }
    UNROLL for (int kt = 0; kt < value_tiles; ++kt) {
      Array<Fragment, 4> sums{};
      UNROLL for (int run = 0; run < Keys / 16; ++run)
          multiply(sums, left[run], planes.template fragments<true>(16 * run + lane % 16, 2 * kt + lane / 16));
      UNROLL for (int i = 0; i < 8; ++i) output[2 * kt + i / 4][i % 4] += sums[i / 4][i % 4] + sums[2 + i / 4][i % 4];
    }
  }

  RABBET_INLINE f32 bias_at(const Coords<Rank + 1>& at, Index row, Index key) const {
    return to_compute(bias.data[bias.offset(at) + row * bias.stride(Rank) + key * bias.stride(Rank + 1)]);
  }

  /// One row in plain f32, by a whole warp.
  RABBET_INLINE void attend_plainly(const Coords<Rank + 1>& at, Index row) const {
    const auto score = [&](Index key) {
      f32 sum = 0;
      NO_UNROLL for (int i = lane_index(); i < KeySize; i += warp_size) sum =
          fmaf(q.data[q.offset(at) + row * q.stride(Rank) + i], k.data[k.offset(at) + key * k.stride(Rank) + i], sum);
      sum = warp_sum<warp_size>(sum) * scale;
      if constexpr (!is_same<Bias, void>) {
        const f32 added = bias_at(at, row, key);
        sum = BiasFills && added <= hiding_bias ? added : sum + added;
      }
      return sum;
    };
    // Padded prompts have many rows that see no key.
    bool sees_a_key = is_same<Bias, void>;
    if constexpr (!is_same<Bias, void>) {
      for (Index key = lane_index(); key < Index(keys); key += warp_size)
        sees_a_key |= bias_at(at, row, key) != lowest<f32>();
      sees_a_key = __ballot_sync(~0u, sees_a_key) != 0;
    }
    f32 largest = lowest<f32>(), total = 0;
    NO_UNROLL for (Index key = 0; key < Index(keys) && sees_a_key && !is_nan(largest); ++key) {
      if (const f32 one = score(key); !(one <= largest)) largest = one;
    }
    const bool is_void = is_nan(largest * 0);
    NO_UNROLL for (Index key = 0; key < Index(keys) && !is_void; ++key) total += expf(score(key) - largest);
    Array<f32, (ValueSize + warp_size - 1) / warp_size> sums{};
    NO_UNROLL for (Index key = 0; key < Index(keys) && !is_void; ++key) {
      const f32 weight = expf(score(key) - largest) / total;
      UNROLL for (int i = 0; i * warp_size < ValueSize; ++i) sums[i] =
          fmaf(weight, v.data[v.offset(at) + key * v.stride(Rank) + min(i * warp_size + lane_index(), ValueSize - 1)],
               sums[i]);
    }
    UNROLL for (int i = 0; i * warp_size < ValueSize; ++i) {
      if (i * warp_size + lane_index() < ValueSize)
        out.data[out.offset(at) + row * out.stride(Rank) + i * warp_size + lane_index()] =
            is_void && !ZeroForNan ? largest * 0 : sums[i];
    }
  }
};
