// Flash decoding: attention for a few queries, whose cost is reading the keys and values.
//
// A cluster takes `Rows` queries that share their keys, and its CTAs take turns over those. A few lanes hold one key,
// and each warp keeps an online softmax. A CTA merges its warps' results, and the first CTA those of the cluster, in a
// fixed order. The kernel may also compute the queries, and the row that a cache gains, which it appends and uses at
// once. Its time is latency, so it works out its addresses before the wait, and has few branches after it.
#pragma once

#include "backends/cuda/codegen/device/mbarrier.cuh"
#include "backends/cuda/flash_decoding/device/sizes.h"

/// A formula reads through one of these, in an order that no value changes. The first notes what the second will load.
struct NotingReads {
  const void* places[decoding_most_nodes];
  int count = 0;

  template <class T>
  RABBET_INLINE auto operator()(const T* place) {
    places[count++] = computed_now(place);
    return to_compute(T{});
  }
};
struct NotedReads {
  const NotingReads& notes;
  int count = 0;

  template <class T>
  RABBET_INLINE auto operator()(const T* /*place*/) {
    const void* const place = notes.places[count++];
    __builtin_assume(__isGlobal(place));
    return to_compute(*static_cast<const T*>(place));
  }
};
struct PlainReads {
  int count = 0;

  template <class T>
  RABBET_INLINE auto operator()(const T* place) const {
    return to_compute(*place);
  }
};

/// `Rank` counts the leading axes and the queries. A CTA's rows lie along `RowAxis`.
/// With `Early`, the keys and values are complete before the wait.
template <class T, class Result, int Rank, int Size, int Rows, int RowAxis, int Splits, bool Early, bool Appends,
          bool ZeroForNan, bool HasBias, class Bias, bool BiasFills>
struct FlashDecoding {
  IndexSpace<Rank> clusters;
  Operand<const T, Rank + 1> k, v;
  Operand<const Bias, Rank + 1> bias;
  Operand<Result, Rank + 1> out;
  T *new_k, *new_v;  ///< The same caches, to append to.
  int count, start;
  f32 scale;

  /// Each function gives one element, from a way to read, the coordinates of a query and a column.
  template <class Query, class Key, class Value>
  RABBET_INLINE void operator()(Query query_at, Key key_at, Value value_at) const {
    Coords<Rank> at = clusters.coords(blockIdx.x / Splits);
    at[RowAxis] *= Rows;
    const auto staged_element = [&](auto& read, int i) -> f32 {
      read.count = 0;
      if (!Appends || i < Rows * Size) return query_at(read, of_row(at, i / Size), i % Size);
      return i < (Rows + 1) * Size ? key_at(read, at, i % Size) : value_at(read, at, i % Size);
    };
    const int own_element = min(int(threadIdx.x), staged_size - 1);
    NotingReads notes;
    staged_element(notes, own_element);
    const Appended appended = append_place(at, threadIdx.x);
    Result* const result = computed_now(result_place(at, threadIdx.x));
    const T* const keys = computed_now(k.data + k.offset(at) + column());
    const T* const values = computed_now(v.data + v.offset(at) + column());
    Array<const Bias*, Rows> bias_rows{};
    if constexpr (HasBias) {
      UNROLL for (int row = 0; row < Rows; ++row) bias_rows[row] =
          computed_now(bias.data + bias.offset(of_row(at, row)));
    }

    int first = rank() * step_keys + threadIdx.x / key_lanes;
    Tile key_tile, value_tile;
    if (Early) {
      key_tile = load(keys, k, first), value_tile = load(values, v, first);
      NO_UNROLL for (int key = first + tile_keys; key < min(count, 8 * tile_keys) && column() < Size;
                     key += Splits * step_keys) {
        prefetch_l2(keys + key * k.stride(Rank));
        prefetch_l2(values + key * v.stride(Rank));
      }
    }
    if constexpr (Splits > 1) {
      if (threadIdx.x == 0) {
        mbarrier().init(1);
        if (rank() == 0) mbarrier().arrive_expect_tx(Splits * Rows * 4 * (Size + 2));
      }
      fence_mbarrier_init<true>();
    }
    griddepcontrol_wait();
    if (!Early) key_tile = load(keys, k, first), value_tile = load(values, v, first);
    Biases biases = load_biases(bias_rows, first);
    const bool has_new_key = Appends && rank() == 0 && threadIdx.x < key_lanes && start < count;
    const Biases new_biases = Appends ? load_biases(bias_rows, start) : Biases{};

    NotedReads noted{notes};
    stage(threadIdx.x, staged_element(noted, own_element), appended);
    if constexpr (staged_size > decoding_threads) {
      PlainReads plain;
      NO_UNROLL for (int i = threadIdx.x + decoding_threads; i < staged_size; i += decoding_threads)
          stage(i, staged_element(plain, i), append_place(at, i));
    }
    __syncthreads();
    Array<Array<f32, 8>, Rows> queries;
    Array<Softmax, Rows> rows;
    UNROLL for (int row = 0; row < Rows; ++row) {
      queries[row] = staged_part(row);
      if (Appends)
        rows[row].start(score(queries[row], staged_part(Rows), new_biases[row][0], has_new_key), staged_part(Rows + 1),
                        has_new_key);
    }

    Array<Array<f32, steps>, Rows> scores;
    const auto score_tile = [&] {
      UNROLL for (int i = 0; i < Rows * steps; ++i) {
        const int row = i / steps, step = i % steps;
        scores[row][step] =
            score(queries[row], widened(key_tile[step]), biases[row][step], is_cached(key_of(first, step)));
      }
    };
    score_tile();
    NO_UNROLL for (int next = rank() * step_keys + tile_keys; next < count; next += tile_keys) {
      first += tile_keys;
      key_tile = load(keys, k, first), biases = load_biases(bias_rows, first);
      UNROLL for (int row = 0; row < Rows; ++row) rows[row].add(scores[row], value_tile);
      value_tile = load(values, v, first);
      score_tile();
    }
    UNROLL for (int row = 0; row < Rows; ++row) rows[row].add(scores[row], value_tile);
    UNROLL for (int row = 0; row < Rows; ++row) rows[row].publish(warps_partial(row, warp_index()));
    __syncthreads();

    if constexpr (Splits > 1) {
      UNROLL for (int turn = 0; turn * decoding_threads < Rows * Size; ++turn) {
        const u32 i = turn * decoding_threads + threadIdx.x;
        if (i >= Rows * Size) break;
        const Merged merged = merge<decoding_warps>(warps_partial(i / Size, 0), i % Size);
        const u32 to = mapa(0, __cvta_generic_to_shared(ctas_partial(i / Size, rank())));
        const Mbarrier there{mapa(0, mbarrier().address)};
        st_async(to + i % Size * 4, there, merged.sum);
        if (i % Size < 2) st_async(to + (Size + i % Size) * 4, there, i % Size == 0 ? merged.largest : merged.total);
      }
      if (rank() > 0 || threadIdx.x >= Rows * Size) return;
      mbarrier().template wait<true>(0);
    }
    UNROLL for (int turn = 0; turn * decoding_threads < Rows * Size; ++turn) {
      const u32 i = turn * decoding_threads + threadIdx.x;
      if (i >= Rows * Size) break;
      const Merged merged = Splits > 1 ? merge<Splits>(ctas_partial(i / Size, 0), i % Size)
                                       : merge<decoding_warps>(warps_partial(i / Size, 0), i % Size);
      *(turn == 0 ? result : result_place(at, i)) =
          to_storage<Result>(ZeroForNan && !(merged.total > 0) ? 0 : __fdividef(merged.sum, merged.total));
    }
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
  static constexpr int staged_size = (Rows + (Appends ? 2 : 0)) * Size;

  using Words = Array<u32, 2 * sizeof(T)>;  ///< Of 8 elements, which the compiler would otherwise move one by one.
  using Tile = Array<Words, steps>;
  using Biases = Array<Array<Bias, steps>, Rows>;

  RABBET_INLINE static Array<f32, 8> widened(const Words& words) { return to_compute(bits_as<Array<T, 8>>(words)); }

  /// All masked so far is not yet NaN.
  RABBET_INLINE static f32 weight(f32 score, f32 largest) {
    return ex2_approx(log2_e * (score - (largest == lowest<f32>() ? 0 : largest)));
  }

  struct Softmax {
    f32 largest = lowest<f32>(), total = 0;
    Array<f32, 8> output{};

    RABBET_INLINE void start(f32 score, const Array<f32, 8>& value, bool is_there) {
      largest = score;
      total = weight(score, score);
      UNROLL for (int i = 0; i < 8; ++i) output[i] = is_there ? total * value[i] : 0;
    }

    RABBET_INLINE void add(const Array<f32, steps>& scores, const Tile& values) {
      f32 higher = largest;  // a NaN shows in its own weight
      UNROLL for (int step = 0; step < steps; ++step) higher = fmaxf(higher, scores[step]);
      UNROLL for (int distance = key_lanes; distance < warp_size; distance *= 2) higher =
          fmaxf(higher, shfl_xor(higher, distance));
      const f32 decay = weight(largest, higher);
      largest = higher;
      total *= decay;
      UNROLL for (int i = 0; i < 8; ++i) output[i] *= decay;
      UNROLL for (int step = 0; step < steps; ++step) {
        const f32 own = weight(scores[step], largest);
        const Array<f32, 8> value = widened(values[step]);
        total += own;
        UNROLL for (int i = 0; i < 8; ++i) output[i] += own * value[i];
      }
    }

    RABBET_INLINE void publish(f32* to) {
      UNROLL for (int distance = key_lanes; distance < warp_size; distance *= 2) {
        total += shfl_xor(total, distance);
        UNROLL for (int i = 0; i < 8; ++i) output[i] += shfl_xor(output[i], distance);
      }
      if (lane_index() < Size / 8) store_vector(to + column(), output);
      if (lane_index() == 0) store_vector(to + Size, Array<f32, 2>{largest, total});
    }
  };

  /// Of all the CTAs that compute an element of the new key or value, one stores it.
  struct Appended {
    T* place;
    bool is_own;
  };

  struct Merged {
    f32 largest = lowest<f32>(), total = 0, sum = 0;
  };

  template <int Count>
  RABBET_INLINE static Merged merge(const f32* partials, int column) {
    Merged merged;
    const f32* const sums = partials + column;
    Array<Array<f32, 2>, Count> statistics;
    UNROLL for (int i = 0; i < Count; ++i) {
      statistics[i] = load_vector<2>(partials + i * partial_floats(Size) + Size);
      merged.largest = fmaxf(merged.largest, statistics[i][0]);
    }
    UNROLL for (int i = 0; i < Count; ++i) {
      const f32 own = weight(statistics[i][0], merged.largest);
      merged.total += own * statistics[i][1];
      merged.sum += own * sums[i * partial_floats(Size)];
    }
    return merged;
  }

  RABBET_INLINE static int rank() { return blockIdx.x % Splits; }
  RABBET_INLINE static int column() { return threadIdx.x % key_lanes * 8; }
  RABBET_INLINE static int key_of(int first, int step) { return first + step * Splits * step_keys; }
  RABBET_INLINE static Coords<Rank> of_row(Coords<Rank> at, int row) { return at[RowAxis] += row, at; }
  RABBET_INLINE bool is_cached(int key) const { return key < count && !(Appends && key == start); }

  RABBET_INLINE static f32* staged() {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<f32*>(shared + 1);
  }
  RABBET_INLINE static Mbarrier mbarrier() { return {u32(__cvta_generic_to_shared(staged())) - 16}; }
  RABBET_INLINE static f32* warps_partial(int row, int warp) {
    return staged() + (Rows + 2) * Size + (row * (decoding_warps + Splits) + warp) * partial_floats(Size);
  }
  RABBET_INLINE static f32* ctas_partial(int row, int rank) { return warps_partial(row, decoding_warps + rank); }
  RABBET_INLINE static Array<f32, 8> staged_part(int row) {
    return Size == 8 * key_lanes || column() < Size ? load_vector<8>(staged() + row * Size + column())
                                                    : Array<f32, 8>{};
  }

  RABBET_INLINE static void stage(int element, f32 value, const Appended& appended) {
    if (element < staged_size) staged()[element] = value;
    if (appended.is_own) *appended.place = to_storage<T>(value);
  }

  RABBET_INLINE Appended append_place(const Coords<Rank>& at, int element) const {
    if (!Appends) return {};
    const bool is_key = element < (Rows + 1) * Size;
    bool is_own = rank() == 0 && element >= Rows * Size && element < staged_size;
    UNROLL for (int axis = 0; axis < Rank; ++axis) is_own &=
        at[axis] == 0 || (is_key ? k.stride(axis) : v.stride(axis)) != 0;
    T* const row =
        is_key ? new_k + k.offset(at) + start * k.stride(Rank) : new_v + v.offset(at) + start * v.stride(Rank);
    return {computed_now(row + element % Size), is_own};
  }

  RABBET_INLINE Result* result_place(const Coords<Rank>& at, int element) const {
    return out.data + out.offset(of_row(at, element / Size)) + element % Size * out.stride(Rank);
  }

  /// What lies past the count is zero.
  RABBET_INLINE Tile load(const T* from, const Operand<const T, Rank + 1>& layout, int first) const {
    Tile tile{};
    UNROLL for (int step = 0; step < steps; ++step) {
      if (const int key = key_of(first, step); is_cached(key) && column() < Size)
        tile[step] = load_vector<2 * sizeof(T)>(reinterpret_cast<const u32*>(from + key * layout.stride(Rank)));
    }
    return tile;
  }

  /// Those past the count repeat the last, so that nothing waits for these loads.
  RABBET_INLINE Biases load_biases(const Array<const Bias*, Rows>& from, int first) const {
    Biases biases{};
    UNROLL for (int i = 0; HasBias && i < Rows * steps; ++i) biases[i / steps][i % steps] =
        from[i / steps][max(min(key_of(first, i % steps), count - 1), 0) * bias.stride(Rank)];
    return biases;
  }

  RABBET_INLINE f32 score(const Array<f32, 8>& query, const Array<f32, 8>& key, Bias stored, bool is_there) const {
    f32 sum = 0;
    UNROLL for (int i = 0; i < 8; ++i) sum += query[i] * key[i];
    const f32 addend = to_compute(stored), whole = warp_sum<key_lanes>(sum) * scale + addend;
    return !is_there ? lowest<f32>() : BiasFills && addend <= hiding_bias ? addend : whole;
  }
};
