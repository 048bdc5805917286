// The two kinds of weights of gemv.cuh: how a stage holds a chunk of 8 columns, and how a warp multiplies its steps.
//
// The weights are the MMA's first operand: its rows i and i + 8 each get half of column i. So a row of A takes two
// columns of the second, and a lane's sum is that of its accumulators 0 and 3.
#pragma once

#include "backends/cuda/few_rows/device/packed.cuh"

/// One warp's part in filling a stage.
struct StageCopy {
  const char* from;
  int offset, bytes;
};

/// For each group of four rows of A, the one that a lane gives.
template <int Groups>
using LaneRows = Array<const char*, Groups>;

/// Each warp copies one column. Those past the end repeat the last.
template <class T, int K>
struct DenseWeights {
  using Element = T;
  using Step = Array<u32, 4>;
  static constexpr GemvStaging staging = dense_staging(K);
  static constexpr int k = K, copiers = gemv_warps;
  static constexpr bool has_short_stages = false;
  static constexpr int most_held = 12;  ///< The steps that a thread's registers have room for.

  RABBET_INLINE static StageCopy copy(const GemvParams& p, int part, int first_column, int chunk) {
    const int column = part * p.width + min(first_column + int(warp_index()), p.width - 1);
    const T* const from = static_cast<const T*>(p.b) + column * p.column_stride + chunk * chunk_k;
    return {reinterpret_cast<const char*>(from), int(warp_index()) * column_bytes, 2 * size_of_chunk(chunk)};
  }

  RABBET_INLINE static void pad(char* /*row*/, int /*thread*/, int /*threads*/) {}
  /// Sorts the elements for the two halves of a column, which are multiplied just as they are loaded.
  RABBET_INLINE static void put(char* row, int first, const Array<T, 8>& values) {
    const auto pairs = bits_as<Array<u32, 4>>(values);
    store_vector(reinterpret_cast<u32*>(row + 2 * first), Array<u32, 4>{pairs[0], pairs[2], pairs[1], pairs[3]});
  }

  RABBET_INLINE static Step load(const char* stage, int chunk, int step) {
    const char* const from = stage + lane_index() / 4 * column_bytes + 2 * (first_k() + step * step_k);
    return is_inside(chunk, step) ? load_vector<4>(reinterpret_cast<const u32*>(from)) : Step{};
  }

  template <int Groups>
  RABBET_INLINE static void accumulate(Array<Fragment, Groups>& acc, const LaneRows<Groups>& rows, const Step& b,
                                       int chunk, int step) {
    UNROLL for (int group = 0; group < Groups; ++group) {
      const T* const from =
          reinterpret_cast<const T*>(rows[group]) + (first_k() + (threadIdx.x & 4)) + chunk * chunk_k + step * step_k;
      const Array<u32, 2> a =
          is_inside(chunk, step) ? load_vector<2>(reinterpret_cast<const u32*>(from)) : Array<u32, 2>{};
      mma_m16n8k16<T>(acc[group], b, a[0], a[1]);
    }
  }

 private:
  static constexpr int chunk_k = staging.chunk_k, step_k = gemv_warps * k_tile, column_bytes = staging.stage_bytes / 8;

  RABBET_INLINE static int size_of_chunk(int chunk) { return min(chunk_k, K - chunk * chunk_k); }
  RABBET_INLINE static int first_k() { return warp_index() * k_tile + threadIdx.x % 4 * 8; }
  RABBET_INLINE static bool is_inside(int chunk, int step) {
    return (step + 1) * step_k <= size_of_chunk(staging.chunks - 1) || first_k() < size_of_chunk(chunk) - step * step_k;
  }
};

/// A stage holds the codes, which four warps copy, and then the scales and the zeros. The halves of a column are
/// neighbouring K tiles.
template <class T, class Format, int K>
struct PackedWeights {
  using Element = T;
  using Step = typename Format::template Step<1>;
  static constexpr GemvStaging staging = packed_staging(K, Format::layout, Format::terms);
  static constexpr int k = K, copiers = Format::has_zeros ? 6 : 5;
  static constexpr bool has_short_stages = staging.chunks == 1 && staging.stage_bytes <= 12 << 10;
  static constexpr int most_held = 0;  ///< The registers are worth more to the kernels that share the SM.

  RABBET_INLINE static StageCopy copy(const GemvParams& p, int part, int first_column, int chunk) {
    const int warp = warp_index(), steps = steps_of(chunk);
    const int first = (part * p.width + min(first_column, p.width - 1)) / 8 * all_steps + chunk * chunk_steps;
    const int step_bytes = warp < 4 ? layout.code_bytes() : warp == 4 ? layout.scale_bytes() : layout.zero_bytes();
    const int bytes = warp >= copiers ? 0 : steps * (warp < 4 ? step_bytes / 4 : step_bytes);
    const void* const array = warp < 4 ? p.packed.codes : warp == 4 ? p.packed.scales : p.packed.zeros;
    const int skipped = warp < 4 ? warp * bytes : 0;
    return {static_cast<const char*>(array) + (first * step_bytes + skipped),
            warp < 4    ? skipped
            : warp == 4 ? scales_offset
                        : zeros_offset,
            bytes};
  }

  /// Zeros fill a row's last step.
  RABBET_INLINE static void pad(char* row, int thread, int threads) {
    for (int first = K + 8 * thread; first < padded_k; first += 8 * threads) put(row, first, {});
  }
  RABBET_INLINE static void put(char* row, int first, const Array<T, 8>& values) {
    const auto terms = Format::split(values);
    UNROLL for (int term = 0; term < Format::terms; ++term)
        store_vector(reinterpret_cast<u32*>(row + 2 * (term * padded_k + first)), terms[term]);
  }

  RABBET_INLINE static Step load(const char* stage, int chunk, int step) {
    if (!is_inside(chunk, step)) return {};
    // Apart from the lane's place, the step's offsets become constants in the instructions.
    const int skipped = step * gemv_warps;
    const PackedOperands from{stage + skipped * layout.code_bytes(),
                              stage + scales_offset + skipped * layout.scale_bytes(),
                              stage + zeros_offset + skipped * layout.zero_bytes()};
    return Format::template load<1>(from, warp_index(), lane_index() / 4);
  }

  template <int Groups>
  RABBET_INLINE static void accumulate(Array<Fragment, Groups>& acc, const LaneRows<Groups>& rows, const Step& b,
                                       int chunk, int step) {
    if (!is_inside(chunk, step)) return;
    const int first = (chunk * chunk_steps + step * gemv_warps) * Format::step_k;
    const int own_bytes = 2 * (warp_index() * Format::step_k + threadIdx.x % 8 * 8);
    UNROLL for (int tile = 0; tile < Format::k_tiles; tile += 2) {
      const Array<u32, 4> even = b.pairs(tile), odd = b.pairs(tile + 1);
      UNROLL for (int group = 0; group < Groups; ++group) {
        UNROLL for (int block = 0; block < Format::tile_blocks; ++block) {
          Fragment sums{};
          UNROLL for (int term = Format::terms - 1; term >= 0; --term) {
            const char* const from = rows[group] + own_bytes + 2 * (term * padded_k + first + tile * k_tile);
            const Array<u32, 4> a = load_vector<4>(reinterpret_cast<const u32*>(from));
            UNROLL for (int i = 0; i < 4; i += 2) {
              mma_m16n8k16<typename Format::Half>(sums, {even[i], odd[i], even[i + 1], odd[i + 1]},
                                                  Format::within(block, a[i]), Format::within(block, a[i + 1]));
            }
          }
          acc[group][0] = fmaf(sums[0], b.scale(tile, block), acc[group][0]);
          acc[group][3] = fmaf(sums[3], b.scale(tile + 1, block), acc[group][3]);
        }
      }
    }
  }

 private:
  static constexpr PackedLayout layout = Format::layout;
  static constexpr int all_steps = layout.steps(K), padded_k = all_steps * Format::step_k;
  static constexpr int chunk_steps = staging.chunk_k / Format::step_k;
  static constexpr int scales_offset = chunk_steps * layout.code_bytes();
  static constexpr int zeros_offset = scales_offset + chunk_steps * layout.scale_bytes();

  RABBET_INLINE static int steps_of(int chunk) {
    return all_steps % chunk_steps == 0 ? chunk_steps : min(chunk_steps, all_steps - chunk * chunk_steps);
  }
  RABBET_INLINE static int own(int step) { return step * gemv_warps + warp_index(); }
  RABBET_INLINE static bool is_inside(int chunk, int step) {
    return (step + 1) * gemv_warps <= steps_of(staging.chunks - 1) || own(step) < steps_of(chunk);
  }
};
