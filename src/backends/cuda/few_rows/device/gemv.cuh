// A decoder's GEMM: a few rows, whose norm it computes itself, times weights that stream through shared memory.
//
// A CTA takes some tiles of 8 columns, and its warps split K. Each warp copies one column of a tile into a ring of
// stages. From sm_90 that is a bulk copy, since plain loads would queue up in front of the running kernel's. The ring
// fills before the wait, and it leaves room on the SM for the next kernel to fill its own, which keeps the memory busy
// across the border. A gated product has several `Parts`, and a thread gets the same column of each.
#pragma once

#include "backends/cuda/codegen/device/cp_async.cuh"
#include "backends/cuda/codegen/device/mma_sync.cuh"
#include "backends/cuda/codegen/device/tma.cuh"
#include "backends/cuda/few_rows/device/params.h"

/// A unit is one tile of one part. A stage holds one chunk of a unit.
template <class T, int Rows, int K, int Parts, int Tiles, int Stages>
class Gemv {
 public:
  RABBET_INLINE explicit Gemv(const GemvParams& params) : p_(params) {}

  RABBET_INLINE void start() {
#if RABBET_ARCH >= 900
    if (threadIdx.x < Stages) full(threadIdx.x).init(gemv_warps);
    fence_mbarrier_init<false>();
    UNROLL for (int stage = 0; stage < Stages; ++stage) {
      // Two at a time fill the memory's pipes. A burst would hold up the running kernel's loads.
      if (stage >= 2) wait(stage - 2, 0);
      fill(stage, stage);
    }
    // A gated product follows attention and its small projection, under which the memory would idle.
    if constexpr (!is_resident && Parts > 1) {
      wait(Stages - 2, 0);
      NO_UNROLL for (int index = Stages; index < min(Stages + prefetched_stages, units * chunks); ++index) {
        if (elect_sync())
          cp_async_bulk_prefetch(weights(index / chunks) + index % chunks * chunk_k, 2 * size_of_chunk(index % chunks));
        __nanosleep(500);
      }
    }
#else
    UNROLL for (int stage = 0; stage < Stages; ++stage) fill(stage, stage);
#endif
    if constexpr (is_resident) {
      UNROLL for (int stage = 0; stage < Stages; ++stage) wait(stage, 0);
    }
    if constexpr (is_held) {
      UNROLL for (int i = 0; i < Stages * steps; ++i) held_[i] = load_b(i / steps, i / steps % chunks, i % steps);
    }
  }

  // In the prologue, a thread holds vectors of 8 elements from one row. Coordinates stop at the edge, so that a load
  // needs no branch.
  static constexpr int row_threads = gemv_threads / Rows;
  RABBET_INLINE int prologue_row() const { return min(own_row(), p_.m - 1); }
  RABBET_INLINE static int k_of(int vector) { return min(own_k(vector), K - 8); }
  RABBET_INLINE static bool holds(int vector) { return own_k(vector) < K; }

  /// Each call has a `place` of its own.
  RABBET_INLINE static f32 row_sum(f32 own, int place) {
    constexpr int row_warps = row_threads / warp_size;
    own = warp_sum<warp_size>(own);
    if (row_warps == 1) return own;
    f32* const sums = reinterpret_cast<f32*>(shared() + 8 * gemv_most_stages) + place * gemv_warps;
    if (lane_index() == 0) sums[warp_index()] = own;
    __syncthreads();
    const Array<f32, row_warps> all = load_vector<row_warps>(sums + own_row() * row_warps);
    f32 total = 0;
    UNROLL for (int i = 0; i < row_warps; ++i) total += all[i];
    return total;
  }

  RABBET_INLINE void put(int vector, const Array<T, 8>& values) const {
    const auto pairs = bits_as<Array<u32, 4>>(values);
    if (holds(vector))
      store_vector(reinterpret_cast<u32*>(row_of_a(own_row()) + own_k(vector)),
                   Array<u32, 4>{pairs[0], pairs[2], pairs[1], pairs[3]});
  }

  RABBET_INLINE void multiply() const {
    __syncthreads();
    if constexpr (is_resident) {
      Array<Accumulators, units> acc{};
      UNROLL for (int stage = 0; stage < Stages; ++stage) accumulate(acc[stage / chunks], stage, stage % chunks);
      UNROLL for (int unit = 0; unit < units; ++unit) publish(acc[unit], unit);
    } else {
      int stage = 0, parity = 0, next = Stages;
      NO_UNROLL for (int unit = 0; unit < units; ++unit) {
        Accumulators acc{};
        NO_UNROLL for (int chunk = 0; chunk < chunks; ++chunk, ++next) {
          wait(stage, parity);
          accumulate(acc, stage, chunk);
          if (next < units * chunks) release();
          fill(stage, next);
          if (++stage == Stages) stage = 0, parity ^= 1;
        }
        publish(acc, unit);
      }
    }
    __syncthreads();
  }

  // In the epilogue, a thread has one row and one column.
  RABBET_INLINE int row() const { return min(result_row(), p_.m - 1); }
  RABBET_INLINE int column(int part) const { return part * p_.width + min(result_column(), p_.width - 1); }
  RABBET_INLINE bool has_result() const { return result_row() < p_.m && tile() < Tiles && result_column() < p_.width; }

  /// The warps' sums, added in a fixed order.
  RABBET_INLINE f32 total(int part) const {
    const f32* const first = partials(tile() * Parts + part, result_row(), 0) + threadIdx.x % 8;
    const auto two = [&](int warp) { return first[warp * units * Rows * 8] + first[(warp + 1) * units * Rows * 8]; };
    static_assert(gemv_warps == 8);
    return (two(0) + two(2)) + (two(4) + two(6));
  }

 private:
  static constexpr int units = Tiles * Parts, chunks = gemv_chunks(K), chunk_k = gemv_chunk_k(K);
  static constexpr int prefetched_stages = 4;  ///< Into the L2 cache. More, or faster, hold up the running kernel.
  static constexpr int stage_bytes = 8 * gemv_row_bytes(chunk_k);
  static constexpr int a_offset = gemv_header_bytes + Stages * stage_bytes;
  static constexpr int step_k = gemv_warps * k_tile, steps = (chunk_k - 1) / step_k + 1;
  /// Whether the ring has room for all the weights, and whether the registers have.
  static constexpr bool is_resident = Stages == units * chunks, is_held = is_resident && Stages * steps <= 12;
  static constexpr int row_groups = (Rows + 3) / 4;
  using Accumulators = Array<Fragment, row_groups>;

  RABBET_INLINE static int own_row() { return Rows == 1 ? 0 : threadIdx.x / row_threads; }
  RABBET_INLINE static int own_k(int vector) { return vector * row_threads * 8 + int(threadIdx.x % row_threads) * 8; }
  RABBET_INLINE static int result_row() { return threadIdx.x / 8 % Rows; }
  RABBET_INLINE static int result_column() { return first_column() + 8 * tile() + threadIdx.x % 8; }
  RABBET_INLINE static int tile() { return threadIdx.x / (8 * Rows); }
  RABBET_INLINE static int first_column() { return blockIdx.x * Tiles * 8; }
  RABBET_INLINE static int size_of_chunk(int chunk) { return min(chunk_k, K - chunk * chunk_k); }

  RABBET_INLINE static char* shared() {
    extern __shared__ uint4 words[];
    return reinterpret_cast<char*>(words);
  }
  RABBET_INLINE static Mbarrier full(int stage) { return {u32(__cvta_generic_to_shared(shared() + 8 * stage))}; }
  RABBET_INLINE static T* column_of_b(int stage, int column) {
    return reinterpret_cast<T*>(shared() + gemv_header_bytes + stage * stage_bytes + column * gemv_row_bytes(chunk_k));
  }
  RABBET_INLINE static T* row_of_a(int row) {
    return reinterpret_cast<T*>(shared() + a_offset + row * gemv_row_bytes(K));
  }
  RABBET_INLINE static f32* partials(int unit, int row, int warp) {
    return reinterpret_cast<f32*>(row_of_a(Rows)) + ((warp * units + unit) * Rows + row) * 8;
  }

  /// This warp's column of a unit. Those past the end repeat the last.
  RABBET_INLINE const T* weights(int unit) const {
    const int column =
        unit % Parts * p_.width + min(first_column() + unit / Parts * 8 + int(warp_index()), p_.width - 1);
    return static_cast<const T*>(p_.b) + column * p_.column_stride;
  }

  /// Starts to copy a chunk, counted over all units, if there is one.
  RABBET_INLINE void fill(int stage, int index) const {
    const T* const from = weights(index / chunks) + index % chunks * chunk_k;
    const u32 to = __cvta_generic_to_shared(column_of_b(stage, warp_index()));
    const int bytes = index < units * chunks ? 2 * size_of_chunk(index % chunks) : 0;
#if RABBET_ARCH >= 900
    if (bytes > 0 && elect_sync()) {
      full(stage).arrive_expect_tx(bytes);
      cp_async_bulk_once(to, from, bytes, full(stage));
    }
#else
    for (int i = 16 * lane_index(); i < bytes; i += 16 * warp_size) cp_async<16>(to + i, from + i / 2, true);
    cp_async_commit();
#endif
  }

  /// A bulk copy could overtake loads of the stage that are still queued, which a barrier alone does not wait for.
  RABBET_INLINE static void release() {
#if RABBET_ARCH >= 900
    fence_proxy_async();
#endif
    __syncthreads();
  }

  RABBET_INLINE static void wait(int stage, int parity) {
#if RABBET_ARCH >= 900
    full(stage).wait(parity);
#else
    cp_async_wait<is_resident ? 0 : Stages - 1>();
    if (!is_resident || stage == 0) __syncthreads();
#endif
  }

  RABBET_INLINE static int first_k() { return warp_index() * k_tile + threadIdx.x % 4 * 8; }
  RABBET_INLINE static bool is_inside(int chunk, int step) {
    return (step + 1) * step_k <= size_of_chunk(chunks - 1) || first_k() < size_of_chunk(chunk) - step * step_k;
  }
  RABBET_INLINE static Array<u32, 4> load_b(int stage, int chunk, int step) {
    const auto* const from =
        reinterpret_cast<const u32*>(column_of_b(stage, lane_index() / 4) + first_k() + step * step_k);
    return is_inside(chunk, step) ? load_vector<4>(from) : Array<u32, 4>{};
  }

  /// The weights are the MMA's first operand, just as they are loaded: its rows i and i + 8 each get half of column i.
  /// So a row of A takes two columns of the second, and `put` has sorted its elements for them.
  RABBET_INLINE void accumulate(Accumulators& acc, int stage, int chunk) const {
    UNROLL for (int step = 0; step < steps; ++step) {
      const Array<u32, 4> b = is_held ? held_[stage * steps + step] : load_b(stage, chunk, step);
      UNROLL for (int group = 0; group < row_groups; ++group) {
        const T* const from = row_of_a((4 * group + lane_index() / 8) % Rows) + (first_k() + (threadIdx.x & 4)) +
                              chunk * chunk_k + step * step_k;
        const Array<u32, 2> a =
            is_inside(chunk, step) ? load_vector<2>(reinterpret_cast<const u32*>(from)) : Array<u32, 2>{};
        mma_m16n8k16<T>(acc[group], b, a[0], a[1]);
      }
    }
  }

  RABBET_INLINE static void publish(const Accumulators& acc, int unit) {
    UNROLL for (int group = 0; group < row_groups; ++group) {
      if (const int row = 4 * group + threadIdx.x % 4; row < Rows)
        partials(unit, row, warp_index())[lane_index() / 4] = acc[group][0] + acc[group][3];
    }
  }

  const GemvParams& p_;
  Array<Array<u32, 4>, is_held ? Stages * steps : 1> held_;
};
