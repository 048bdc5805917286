// A global pool and the product after it, for one image a cluster, on Hopper.
//
// The eight blocks of a cluster share 64 columns and divide the channels, so a block reads no more of the features than
// of the weights. Each of its warps multiplies 8 of the columns, and sends their sums to the block of its own number.
#pragma once

#include "backends/cuda/codegen/device/barrier.cuh"
#include "backends/cuda/codegen/device/warp_mma.cuh"
#include "backends/cuda/few_rows/device/sizes.h"

/// A block has `Depth` times 32 channels.
template <class T, class Bias, class Result, int Depth>
struct PooledRow {
  Operand<const T, 2> features;  ///< By image and pixel.
  Operand<const T, 1> weights;   ///< By column.
  Operand<Result, 2> result;
  const Bias* bias;
  alignas(8) int pixels, columns, terms;

  template <class Scale, class Finish>
  RABBET_INLINE void operator()(Scale scale, Finish finish) const {
    __shared__ Shared shared;
    const Barrier landed{address_of(&shared.barrier)};
    if (threadIdx.x == 0) {
      landed.init(1);
      landed.arrive_and_expect(sizeof shared.inbox);
    }
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    const Vectors own = load_weights();
    const int column = blockIdx.x * 8 + threadIdx.x % 8;
    f32 total = 0;
    if constexpr (!is_same<Bias, void>) total = widen(bias[min(column, columns - 1)]);
    await_previous_kernel();

    pool(shared, scale);
    const Fragment sums = multiply_all(shared, own);
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");  // every block's barrier is ready
    const u32 slot = in_block(warp(), address_of(shared.inbox[rank()][threadIdx.x % 4]));
    if (lane_index() < 4) send(slot, {in_block(warp(), landed.address)}, sums);
    if (warp() > 0) return;

    landed.wait<true>(0);
    UNROLL for (int from = 0; from < parts; ++from) total += shared.inbox[from][column % 8 / 2][column % 2];
    if (threadIdx.x < 8 && column < columns)
      *result.address({int(blockIdx.y), column}) = finish({total}, blockIdx.y, column)[0];
  }

 private:
  static constexpr int parts = pooled_row_parts;
  static constexpr int block_terms = step_terms * Depth;
  static constexpr int warp_pixels = pooled_row_warp_pixels;

  using Vectors = Pack<Pack<u32, 4>, Depth>;

  struct alignas(16) Shared {
    f32 pixel_sums[parts][8 * warp_size];  ///< By warp and channel.
    T pooled[8 * warp_size];
    f32 inbox[parts][4][4];  ///< The first quad's fragments, from each block.
    u64 barrier;
  };

  RABBET_INLINE static u32 address_of(const void* shared) { return __cvta_generic_to_shared(shared); }
  RABBET_INLINE static int warp() { return warp_index(); }
  RABBET_INLINE static int rank() { return blockIdx.x % parts; }

  RABBET_INLINE Vectors load_weights() const {
    const int column = min(int(blockIdx.x / parts * parts + warp()) * 8 + int(lane_index()) / 4, columns - 1);
    const int term = rank() * block_terms + threadIdx.x % 4 * 8;
    const u32* pairs = reinterpret_cast<const u32*>(weights.address({column}) + term);
    Vectors own{};
    UNROLL for (int step = 0; step < Depth; ++step) {
      if (term + step_terms * step < terms) own[step] = load_vector<4>(pairs + step_terms / 2 * step);
    }
    return own;
  }

  /// A lane sums eight channels over its warp's share of the pixels, and then a thread finishes one channel.
  template <class Scale>
  RABBET_INLINE void pool(Shared& shared, Scale scale) const {
    const int first = rank() * block_terms, end = min(first + block_terms, terms);
    const int own = min(first + 8 * int(lane_index()), end - 8);
    Pack<T, 8> loaded[warp_pixels];
    UNROLL for (int i = 0; i < warp_pixels; ++i) {
      loaded[i] = load_vector<8>(features.address({int(blockIdx.y), min(i * parts + warp(), pixels - 1)}) + own);
    }
    __syncwarp();  // or ptxas saves registers by waiting for one load at a time
    Pack<f32, 8> sums{};
    UNROLL for (int i = 0; i < warp_pixels; ++i) {
      UNROLL for (int c = 0; c < 8; ++c) sums[c] += i * parts + warp() < pixels ? widen(loaded[i][c]) : 0;
    }
    store_vector(&shared.pixel_sums[warp()][8 * lane_index()], sums);
    __syncthreads();

    f32 sum = 0;
    UNROLL for (int from = 0; from < parts; ++from) sum += shared.pixel_sums[from][threadIdx.x];
    const int channel = first + threadIdx.x;
    shared.pooled[threadIdx.x] = channel < end ? scale({sum}, channel)[0] : T{};
    __syncthreads();
  }

  /// Every row of the result is the same.
  RABBET_INLINE static Fragment multiply_all(const Shared& shared, const Vectors& own) {
    Fragment halves[2] = {};
    UNROLL for (int step = 0; step < Depth; ++step) {
      const auto row = load_vector<4>(reinterpret_cast<const u32*>(shared.pooled + 32 * step + threadIdx.x % 4 * 8));
      UNROLL for (int i = 0; i < 4; i += 2) {
        multiply<T>(halves[i / 2], {row[i], row[i], row[i + 1], row[i + 1]}, own[step][i], own[step][i + 1]);
      }
    }
    return {halves[0][0] + halves[1][0], halves[0][1] + halves[1][1], 0, 0};
  }
};
