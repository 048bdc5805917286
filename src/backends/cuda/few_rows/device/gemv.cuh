// A decoder's GEMM: a few rows, whose norm it computes itself, times weights that stream through shared memory.
//
// A CTA takes some tiles of 8 columns, and its warps split K. Together they copy each tile into a ring of
// stages. From sm_90 that is a bulk copy, since plain loads would queue up in front of the running kernel's. The ring
// fills before the wait, and it leaves room on the SM for the next kernel to fill its own, which keeps the memory busy
// across the border. A gated product has several `Parts`, and a thread gets the same column of each.
#pragma once

#include "backends/cuda/codegen/device/cp_async.cuh"
#include "backends/cuda/codegen/device/tma.cuh"
#include "backends/cuda/few_rows/device/gemv_weights.cuh"

/// A unit is one tile of one part. A stage holds one chunk of a unit.
template <class Weights, int Rows, int Parts, int Tiles, int Stages>
class Gemv {
  using T = typename Weights::Element;
  static constexpr int K = Weights::k;

 public:
  RABBET_INLINE explicit Gemv(const GemvParams& params) : p_(params) {}

  RABBET_INLINE void start() {
#if RABBET_ARCH >= 900
    if (threadIdx.x < Stages) full(threadIdx.x).init(Weights::copiers);
    fence_mbarrier_init<false>();
    UNROLL for (int stage = 0; stage < Stages; ++stage) {
      // About 32 KB at a time fill the memory's pipes. A burst would hold up the running kernel's loads.
      if (stage >= in_flight) wait(stage - in_flight, 0);
      fill(stage, stage);
    }
    // A gated product follows attention and its small projection, under which the memory would idle.
    if constexpr (!is_resident && Parts > 1) {
      wait(max(Stages - in_flight, 0), 0);
      NO_UNROLL for (int index = Stages; index < min(Stages + prefetched_stages, units * chunks); ++index) {
        const StageCopy copy = copy_of(index);
        if (copy.bytes > 0 && elect_sync()) cp_async_bulk_prefetch(copy.from, copy.bytes);
        __nanosleep(500);
      }
    }
#else
    UNROLL for (int stage = 0; stage < Stages; ++stage) fill(stage, stage);
#endif
    Weights::pad(row_of_a(own_row()), threadIdx.x % row_threads, row_threads);
    if constexpr (is_resident) {
      UNROLL for (int stage = 0; stage < Stages; ++stage) wait(stage, 0);
    }
    if constexpr (is_held) {
      UNROLL for (int i = 0; i < Stages * steps; ++i) held_[i] =
          Weights::load(stage_at(i / steps), i / steps % chunks, i % steps);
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
    if (holds(vector)) Weights::put(row_of_a(own_row()), own_k(vector), values);
  }

  RABBET_INLINE void multiply() const {
    __syncthreads();
    if constexpr (is_resident) {
      Array<Accumulators, units> acc{};
      UNROLL for (int stage = 0; stage < Stages; ++stage) accumulate(acc[stage / chunks], stage, stage % chunks);
      UNROLL for (int unit = 0; unit < units; ++unit) publish(acc[unit], unit);
    } else {
      int stage = 0, parity = 0, next = Stages;
      NO_UNROLL for (int unit = 0; unit < units; unit += batch) {
        Array<Accumulators, batch> acc{};
        NO_UNROLL for (int chunk = 0; chunk < chunks; ++chunk, next += batch) {
          Array<int, batch> stages;
          UNROLL for (int i = 0; i < batch; ++i) {
            wait(stages[i] = stage, parity);
            if (++stage == Stages) stage = 0, parity ^= 1;
          }
          UNROLL for (int i = 0; i < batch; ++i) accumulate(acc[i], stages[i], chunk);
          if (next < units * chunks) release();
          UNROLL for (int i = 0; i < batch; ++i) fill(stages[i], next + i);
        }
        UNROLL for (int i = 0; i < batch; ++i) publish(acc[i], unit + i);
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
  static constexpr int units = Tiles * Parts, chunks = Weights::staging.chunks, steps = Weights::staging.steps;
  static constexpr int in_flight = Weights::has_short_stages ? 4 : 2;
  /// The stages that are multiplied side by side, which hides the latency of unpacking.
  static constexpr int batch = RABBET_ARCH >= 900 && Weights::has_short_stages && units % 2 == 0 && Stages >= 4 ? 2 : 1;
  /// Into the L2 cache. More, or faster, hold up the running kernel, and short ones only delay this one.
  static constexpr int prefetched_stages = Weights::has_short_stages ? 0 : 4;
  /// Whether the ring has room for all the weights, and whether the registers have.
  static constexpr bool is_resident = Stages == units * chunks;
  static constexpr bool is_held = is_resident && Stages * steps <= Weights::most_held;
  static constexpr int row_groups = (Rows + 3) / 4;
  using Accumulators = Array<Fragment, row_groups>;

  RABBET_INLINE static int own_row() { return Rows == 1 ? 0 : threadIdx.x / row_threads; }
  RABBET_INLINE static int own_k(int vector) { return vector * row_threads * 8 + int(threadIdx.x % row_threads) * 8; }
  RABBET_INLINE static int result_row() { return threadIdx.x / 8 % Rows; }
  RABBET_INLINE static int result_column() { return first_column() + 8 * tile() + threadIdx.x % 8; }
  RABBET_INLINE static int tile() { return threadIdx.x / (8 * Rows); }
  RABBET_INLINE static int first_column() { return blockIdx.x * Tiles * 8; }

  RABBET_INLINE static char* shared() {
    extern __shared__ uint4 words[];
    return reinterpret_cast<char*>(words);
  }
  RABBET_INLINE static Mbarrier full(int stage) { return {u32(__cvta_generic_to_shared(shared() + 8 * stage))}; }
  RABBET_INLINE static char* stage_at(int stage) {
    return shared() + gemv_header_bytes + stage * Weights::staging.stage_bytes;
  }
  RABBET_INLINE static char* row_of_a(int row) { return stage_at(Stages) + row * Weights::staging.row_bytes; }
  RABBET_INLINE static f32* partials(int unit, int row, int warp) {
    return reinterpret_cast<f32*>(row_of_a(Rows)) + ((warp * units + unit) * Rows + row) * 8;
  }

  /// This warp's part of a chunk, counted over all units.
  RABBET_INLINE StageCopy copy_of(int index) const {
    const int unit = index / chunks;
    return Weights::copy(p_, unit % Parts, first_column() + unit / Parts * 8, index % chunks);
  }

  /// Starts to copy that, if there is such a chunk.
  RABBET_INLINE void fill(int stage, int index) const {
    const StageCopy copy = copy_of(index);
    const u32 to = __cvta_generic_to_shared(stage_at(stage) + copy.offset);
    const int bytes = index < units * chunks ? copy.bytes : 0;
#if RABBET_ARCH >= 900
    if (bytes > 0 && elect_sync()) {
      full(stage).arrive_expect_tx(bytes);
      cp_async_bulk_once(to, copy.from, bytes, full(stage));
    }
#else
    for (int i = 16 * lane_index(); i < bytes; i += 16 * warp_size) cp_async<16>(to + i, copy.from + i, true);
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

  RABBET_INLINE void accumulate(Accumulators& acc, int stage, int chunk) const {
    LaneRows<row_groups> rows;
    UNROLL for (int group = 0; group < row_groups; ++group) rows[group] =
        row_of_a((4 * group + lane_index() / 8) % Rows);
    UNROLL for (int step = 0; step < steps; ++step) {
      const auto b = is_held ? held_[stage * steps + step] : Weights::load(stage_at(stage), chunk, step);
      Weights::accumulate(acc, rows, b, chunk, step);
    }
  }

  RABBET_INLINE static void publish(const Accumulators& acc, int unit) {
    UNROLL for (int group = 0; group < row_groups; ++group) {
      if (const int row = 4 * group + threadIdx.x % 4; row < Rows)
        partials(unit, row, warp_index())[lane_index() / 4] = acc[group][0] + acc[group][3];
    }
  }

  const GemvParams& p_;
  Array<typename Weights::Step, is_held ? Stages * steps : 1> held_;
};
