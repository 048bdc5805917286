// Flash decoding: attention for a few queries, whose cost is reading the keys and values.
//
// A cluster takes `Rows` queries that share their keys, and its CTAs take turns over those. A few lanes hold one key
// and keep an online softmax of their own. The first CTA merges the warps' results in a fixed order.
// The kernel may also compute the queries, and the row that a cache gains, which it appends and uses at once.
#pragma once

#include "backends/cuda/codegen/device/mbarrier.cuh"
#include "backends/cuda/flash_decoding/device/sizes.h"

/// `Rank` counts the leading axes and the queries. A CTA's rows lie along `RowAxis`. `Bias` is void if there is none.
/// With `Early`, the keys and values are complete before the wait.
template <class T, class Result, int Rank, int Size, int Rows, int RowAxis, int Splits, bool Early, bool ZeroForNan,
          class Bias, bool BiasFills>
struct FlashDecoding {
  IndexSpace<Rank> clusters;
  Operand<const T, Rank + 1> k, v;
  Operand<const Bias, Rank + 1> bias;
  Operand<Result, Rank + 1> out;
  T *new_k, *new_v;  ///< The same caches, to append to.
  int count, start;  ///< Without an append, `start` is negative.
  f32 scale;

  /// Each function gives one element, from the coordinates of a query and a column.
  template <class Query, class Key, class Value>
  RABBET_INLINE void operator()(Query query_at, Key key_at, Value value_at) const {
    Coords<Rank> at = clusters.coords(blockIdx.x / Splits);
    at[RowAxis] *= Rows;
    int first = rank() * step_keys + threadIdx.x / key_lanes;
    Tile tile;
    if (Early) tile = load(at, first);
    if constexpr (Splits > 1) {
      if (threadIdx.x == 0) {
        mbarrier().init(1);
        if (rank() == 0) mbarrier().arrive_expect_tx((Splits - 1) * decoding_warps * Rows * (4 * Size + 16));
      }
      fence_mbarrier_init<true>();
    }
    griddepcontrol_wait();
    if (!Early) tile = load(at, first);
    Biases biases = load_biases(at, first);

    NO_UNROLL for (int i = threadIdx.x; i < (Rows + (start >= 0 ? 2 : 0)) * Size; i += decoding_threads) {
      const int row = i / Size, column = i % Size;
      if (row < Rows) {
        staged()[i] = query_at(of_row(at, row), column);
      } else if (row == Rows) {
        staged()[i] = append(new_k, k, at, column, key_at(at, column));
      } else {
        staged()[i] = append(new_v, v, at, column, value_at(at, column));
      }
    }
    __syncthreads();
    Array<Array<f32, 8>, Rows> queries;
    UNROLL for (int row = 0; row < Rows; ++row) queries[row] = staged_part(row);

    Array<Softmax, Rows> rows;
    NO_UNROLL for (int done = tile_keys; true; done += tile_keys, first += tile_keys) {
      const Tile next = load(at, first + tile_keys);
      const Biases next_biases = load_biases(at, first + tile_keys);
      attend(rows, queries, tile, biases, first, count - done + tile_keys - rank() * step_keys);
      if (done >= count) break;
      tile = next, biases = next_biases;
    }
    UNROLL for (int row = 0; row < Rows; ++row) publish(rows[row], row);
    if (rank() > 0) return;
    __syncthreads();
    if constexpr (Splits > 1) mbarrier().template wait<true>(0);
    merge(at);
  }

 private:
  static constexpr int key_lanes = Size <= 8     ? 1
                                   : Size <= 16  ? 2
                                   : Size <= 32  ? 4
                                   : Size <= 64  ? 8
                                   : Size <= 128 ? 16
                                                 : 32;
  static constexpr int step_keys = decoding_threads / key_lanes;
  static constexpr int steps = sizeof(T) == 2 ? 4 : 2;
  static constexpr int tile_keys = steps * Splits * step_keys;
  static constexpr int partials = Splits * decoding_warps;

  struct Tile {
    Array<T, 8> keys[steps], values[steps];
  };
  using Biases = Array<Array<f32, steps>, Rows>;

  struct Softmax {
    f32 largest = lowest<f32>(), total = 0;
    Array<f32, 8> output{};

    /// All masked so far is not yet NaN.
    RABBET_INLINE static f32 weight(f32 score, f32 largest) {
      return ex2_approx(log2_e * (score - (largest == lowest<f32>() ? 0 : largest)));
    }
    RABBET_INLINE void raise_to(f32 higher) {
      const f32 decay = weight(largest, higher);
      largest = higher;
      total *= decay;
      UNROLL for (int i = 0; i < 8; ++i) output[i] *= decay;
    }
  };

  RABBET_INLINE static int rank() { return blockIdx.x % Splits; }
  RABBET_INLINE static int column() { return threadIdx.x % key_lanes * 8; }
  RABBET_INLINE static int key_of(int first, int step) { return first + step * Splits * step_keys; }
  RABBET_INLINE static Coords<Rank> of_row(Coords<Rank> at, int row) { return at[RowAxis] += row, at; }

  RABBET_INLINE static f32* staged() {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<f32*>(shared + 1);
  }
  RABBET_INLINE static Mbarrier mbarrier() { return {u32(__cvta_generic_to_shared(staged())) - 16}; }
  RABBET_INLINE static f32* partial(int row, int index) {
    return staged() + (Rows + 2) * Size + (row * partials + index) * partial_floats(Size);
  }
  RABBET_INLINE static Array<f32, 8> staged_part(int row) {
    return column() < Size ? load_vector<8>(staged() + row * Size + column()) : Array<f32, 8>{};
  }

  /// What lies past the count is zero.
  RABBET_INLINE Tile load(const Coords<Rank>& at, int first) const {
    Tile tile{};
    UNROLL for (int step = 0; step < steps; ++step) {
      const int key = key_of(first, step);
      if (key >= count || key == start || column() >= Size) continue;
      tile.keys[step] = load_vector<8>(k.data + k.offset(at) + key * k.stride(Rank) + column());
      tile.values[step] = load_vector<8>(v.data + v.offset(at) + key * v.stride(Rank) + column());
    }
    return tile;
  }

  RABBET_INLINE Biases load_biases(const Coords<Rank>& at, int first) const {
    Biases biases{};
    if constexpr (!is_same<Bias, void>) {
      UNROLL for (int i = 0; i < Rows * steps; ++i) {
        const int row = i / steps, key = key_of(first, i % steps);
        if (key < count)
          biases[row][i % steps] = to_compute(bias.data[bias.offset(of_row(at, row)) + key * bias.stride(Rank)]);
      }
    }
    return biases;
  }

  /// Of all the CTAs that compute an element, one stores it.
  RABBET_INLINE f32 append(T* cache, const Operand<const T, Rank + 1>& layout, const Coords<Rank>& at, int column,
                           f32 value) const {
    bool is_first = rank() == 0;
    UNROLL for (int axis = 0; axis < Rank; ++axis) is_first &= at[axis] == 0 || layout.stride(axis) != 0;
    if (is_first) cache[layout.offset(at) + start * layout.stride(Rank) + column] = to_storage<T>(value);
    return value;
  }

  /// This CTA has no key in the steps that start at `left` or later.
  RABBET_INLINE void attend(Array<Softmax, Rows>& rows, const Array<Array<f32, 8>, Rows>& queries, const Tile& tile,
                            const Biases& biases, int first, int left) const {
    Biases scores;
    UNROLL for (int step = 0; step < steps; ++step) {
      const int key = key_of(first, step);
      const Array<f32, 8> own = key == start ? staged_part(Rows) : to_compute(tile.keys[step]);
      UNROLL for (int row = 0; row < Rows; ++row) {
        f32 sum = 0;
        UNROLL for (int i = 0; i < 8; ++i) sum += queries[row][i] * own[i];
        const f32 addend = biases[row][step], score = warp_sum<key_lanes>(sum) * scale + addend;
        scores[row][step] = key >= count ? lowest<f32>() : BiasFills && addend <= hiding_bias ? addend : score;
      }
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      f32 largest = rows[row].largest;
      UNROLL for (int step = 0; step < steps; ++step) largest = greater(largest, scores[row][step]);
      rows[row].raise_to(largest);
    }
    UNROLL for (int step = 0; step < steps; ++step) {
      if (key_of(0, step) >= left) break;
      const int key = key_of(first, step);
      const Array<f32, 8> own = key == start && key < count ? staged_part(Rows + 1) : to_compute(tile.values[step]);
      UNROLL for (int row = 0; row < Rows; ++row) {
        const f32 weight = Softmax::weight(scores[row][step], rows[row].largest);
        rows[row].total += weight;
        UNROLL for (int i = 0; i < 8; ++i) rows[row].output[i] += weight * own[i];
      }
    }
  }

  /// Merges a warp's keys, and sends the result to the first CTA.
  RABBET_INLINE static void publish(Softmax own, int row) {
    f32 largest = own.largest;
    UNROLL for (int distance = key_lanes; distance < warp_size; distance *= 2) largest =
        greater(largest, shfl_xor(largest, distance));
    own.raise_to(largest);
    UNROLL for (int distance = key_lanes; distance < warp_size; distance *= 2) {
      own.total += shfl_xor(own.total, distance);
      UNROLL for (int i = 0; i < 8; ++i) own.output[i] += shfl_xor(own.output[i], distance);
    }
    f32* const to = partial(row, rank() * decoding_warps + warp_index());
    const auto send = [&](int offset, const Array<f32, 4>& four) {
      if constexpr (Splits > 1) {
        if (rank() > 0)
          return st_async(mapa(0, __cvta_generic_to_shared(to + offset)), {mapa(0, mbarrier().address)}, four);
      }
      store_vector(to + offset, four);
    };
    const auto halves = bits_as<Array<Array<f32, 4>, 2>>(own.output);
    if (lane_index() < Size / 8) send(column(), halves[0]), send(column() + 4, halves[1]);
    if (lane_index() == 0) send(Size, {own.largest, own.total});
  }

  /// Four lanes share the partial results of one element.
  RABBET_INLINE void merge(const Coords<Rank>& at) const {
    NO_UNROLL for (int element = threadIdx.x / 4; element < Rows * Size; element += decoding_threads / 4) {
      const int row = element / Size, column = element % Size;
      Array<Array<f32, 2>, partials / 4> statistics;
      f32 largest = lowest<f32>(), total = 0, sum = 0;
      UNROLL for (int i = 0; i < partials / 4; ++i) {
        statistics[i] = load_vector<2>(partial(row, 4 * i + threadIdx.x % 4) + Size);
        largest = fmaxf(largest, statistics[i][0]);  // a NaN shows in its own weight
      }
      largest = warp_reduce<4>(largest, [](f32 a, f32 b) { return fmaxf(a, b); });
      UNROLL for (int i = 0; i < partials / 4; ++i) {
        const f32 weight = Softmax::weight(statistics[i][0], largest);
        total += weight * statistics[i][1];
        sum += weight * partial(row, 4 * i + threadIdx.x % 4)[column];
      }
      total = warp_sum<4>(total), sum = warp_sum<4>(sum);
      if (threadIdx.x % 4 == 0) {
        out.data[out.offset(of_row(at, row)) + column * out.stride(Rank)] =
            to_storage<Result>(ZeroForNan && !(total > 0) ? 0 : sum * __frcp_rn(total));
      }
    }
  }
};
