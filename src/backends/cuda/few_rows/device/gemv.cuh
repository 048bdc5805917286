// A decoder's GEMM: a few rows, whose norm it computes itself, times weights that stream through shared memory.
//
// A CTA takes some tiles of 8 columns, and its warps split K. Each thread copies its own fragments of the weights into
// a ring of stages, so the mainloop has no barrier. The ring fills before the wait, and it leaves room on the SM for
// the next kernel to fill its own, which keeps the memory busy across the border. A gated product has several `Parts`,
// and a thread gets the same column of each.
#pragma once

#include "backends/cuda/codegen/device/cp_async.cuh"
#include "backends/cuda/codegen/device/mma_sync.cuh"
#include "backends/cuda/few_rows/device/params.h"

/// A stage holds `Steps` K tiles for each warp.
template <class T, int Rows, int Parts, int Steps, int Stages>
class Gemv {
 public:
  RABBET_INLINE explicit Gemv(const GemvParams& params)
      : p_(params),
        first_column_(blockIdx.x * params.tiles * 8),
        units_(min(params.tiles, (params.width - first_column_ + 7) / 8) * Parts),
        first_k_(warp_index() * params.warp_steps * k_tile + threadIdx.x % 4 * 8),
        end_k_(min(params.k, int(warp_index() + 1) * params.warp_steps * k_tile)) {
    UNROLL for (int stage = 0; stage < Stages; ++stage) fill(stage);
#if __CUDA_ARCH__ >= 900
    if (const int unit = threadIdx.x / 8; unit < min(units_, p_.prefetched)) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(weights(unit, threadIdx.x % 8)), "r"(2 * p_.k));
    }
#endif
  }

  // In the prologue, a thread holds vectors of 8 elements from one row.
  static constexpr int row_threads = gemv_threads / Rows;
  RABBET_INLINE static int prologue_row() { return threadIdx.x / row_threads; }
  RABBET_INLINE static int k_of(int vector) { return (vector * row_threads + threadIdx.x % row_threads) * 8; }
  RABBET_INLINE bool holds(int vector) const { return prologue_row() < p_.m && k_of(vector) < p_.k; }

  /// Each call has a `place` of its own.
  RABBET_INLINE static f32 row_sum(f32 own, int place) {
    constexpr int row_warps = row_threads / warp_size;
    own = warp_sum<warp_size>(own);
    if (row_warps == 1) return own;
    f32* const sums = reinterpret_cast<f32*>(shared()) + place * gemv_warps;
    if (lane_index() == 0) sums[warp_index()] = own;
    __syncthreads();
    const Array<f32, row_warps> all = load_vector<row_warps>(sums + prologue_row() * row_warps);
    f32 total = 0;
    UNROLL for (int i = 0; i < row_warps; ++i) total += all[i];
    return total;
  }

  RABBET_INLINE void put(int vector, const Array<T, 8>& values) const {
    if (holds(vector)) store_vector(row_of_a(prologue_row()) + k_of(vector), values);
  }

  RABBET_INLINE void multiply() {
    __syncthreads();
    const int row = lane_index() / 4;
    int stage = 0;
    NO_UNROLL for (int unit = 0; unit < units_; ++unit) {
      Fragment acc[Steps] = {};
      NO_UNROLL for (int chunk = 0; chunk < p_.chunks; ++chunk) {
        cp_async_wait<Stages - 1>();
        UNROLL for (int step = 0; step < Steps; ++step) {
          const int k = first_k_ + (chunk * Steps + step) * k_tile;
          const Array<u32, 4> b = load_vector<4>(slot(stage, step));
          const Array<u32, 4> a =
              row < p_.m && k < end_k_ ? load_vector<4>(reinterpret_cast<u32*>(row_of_a(row) + k)) : Array<u32, 4>{};
          mma_m16n8k16<T>(acc[step], {a[0], 0, a[1], 0}, b[0], b[1]);
          mma_m16n8k16<T>(acc[step], {a[2], 0, a[3], 0}, b[2], b[3]);
        }
        fill(stage);
        stage = stage + 1 == Stages ? 0 : stage + 1;
      }
      Array<f32, 2> pair{};
      UNROLL for (int step = 0; step < Steps; ++step) pair[0] += acc[step][0], pair[1] += acc[step][1];
      if (row < Rows) store_vector(partials(unit, row, warp_index()) + threadIdx.x % 4 * 2, pair);
    }
    __syncthreads();
  }

  // In the epilogue, a thread has one row and one column.
  RABBET_INLINE static int row() { return threadIdx.x / 8 % Rows; }
  RABBET_INLINE int column(int part) const { return part * p_.width + first_column_ + 8 * tile() + threadIdx.x % 8; }
  RABBET_INLINE bool has_result() const { return row() < p_.m && tile() < p_.tiles && column(0) < p_.width; }

  /// The warps' sums, added in a fixed order.
  RABBET_INLINE f32 total(int part) const {
    f32 sum = 0;
    UNROLL for (int warp = 0; warp < gemv_warps; ++warp) sum +=
        partials(tile() * Parts + part, row(), warp)[threadIdx.x % 8];
    return sum;
  }

 private:
  static constexpr int ring_offset = 4 * gemv_most_sums * gemv_warps;
  static constexpr int a_offset = ring_offset + Stages * Steps * gemv_threads * 16;

  RABBET_INLINE static int tile() { return threadIdx.x / (8 * Rows); }

  RABBET_INLINE static char* shared() {
    extern __shared__ uint4 words[];
    return reinterpret_cast<char*>(words);
  }
  RABBET_INLINE static u32* slot(int stage, int step) {
    return reinterpret_cast<u32*>(shared() + ring_offset + ((stage * Steps + step) * gemv_threads + threadIdx.x) * 16);
  }
  RABBET_INLINE T* row_of_a(int row) const {
    return reinterpret_cast<T*>(shared() + a_offset + row * gemv_row_bytes(p_.k));
  }
  RABBET_INLINE f32* partials(int unit, int row, int warp) const {
    return reinterpret_cast<f32*>(row_of_a(Rows)) + ((warp * p_.tiles * Parts + unit) * Rows + row) * 8;
  }

  /// A unit is one tile of one part. Columns past the end repeat the last.
  RABBET_INLINE const T* weights(int unit, int line) const {
    const int column = unit % Parts * p_.width + min(first_column_ + unit / Parts * 8 + line, p_.width - 1);
    return static_cast<const T*>(p_.b) + column * p_.column_stride;
  }

  /// Starts the next chunk's copies, if there is one.
  RABBET_INLINE void fill(int stage) {
    const T* const line = weights(next_unit_, lane_index() / 4);
    UNROLL for (int step = 0; step < Steps; ++step) {
      const int k = first_k_ + (next_chunk_ * Steps + step) * k_tile;
      cp_async<16>(__cvta_generic_to_shared(slot(stage, step)), line + (k < end_k_ ? k : 0), k < end_k_,
                   next_unit_ < units_);
    }
    cp_async_commit();
    if (++next_chunk_ == p_.chunks) next_chunk_ = 0, ++next_unit_;
  }

  const GemvParams& p_;
  const int first_column_, units_, first_k_, end_k_;
  int next_unit_ = 0, next_chunk_ = 0;
};
