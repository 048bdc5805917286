// A global pool and the GEMM after it, for one image a cluster, from sm_90 on.
//
// The eight blocks of a cluster share 64 columns and split K, the channels, so a block reads no more of the features
// than of the weights. Each of its warps multiplies 8 of the columns, and warp i sends its results to block i.
#pragma once

#include "backends/cuda/codegen/device/mbarrier.cuh"
#include "backends/cuda/codegen/device/mma_sync.cuh"
#include "backends/cuda/few_rows/device/params.h"

/// A block has `KTiles` times 32 channels.
template <class T, class Bias, class Result, int KTiles>
struct PooledRow {
  FewRowsParams<T, Bias, Result> params;

  template <class Scale, class Epilogue>
  RABBET_INLINE void operator()(Scale scale, Epilogue epilogue) const {
    __shared__ Shared shared;
    const Mbarrier mbarrier{address_of(&shared.barrier)};
    if (threadIdx.x == 0) {
      mbarrier.init(1);
      mbarrier.arrive_expect_tx(sizeof shared.inbox);
    }
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    const Vectors own = load_weights();
    const int column = blockIdx.x * 8 + threadIdx.x % 8;
    f32 total = 0;
    if constexpr (!is_same<Bias, void>) total = to_compute(params.bias[min(column, params.n - 1)]);
    griddepcontrol_wait();

    pool(shared, scale);
    const Fragment acc = multiply_all(shared, own);
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");  // every block's barrier is ready
    const u32 remote = mapa(warp(), address_of(shared.inbox[rank()][threadIdx.x % 4]));
    if (lane_index() < 4) st_async(remote, {mapa(warp(), mbarrier.address)}, acc);
    if (warp() > 0) return;

    mbarrier.wait<true>(0);
    UNROLL for (int from = 0; from < splits; ++from) total += shared.inbox[from][column % 8 / 2][column % 2];
    if (threadIdx.x < 8 && column < params.n)
      *params.result.address({int(blockIdx.y), column}) = epilogue({total}, blockIdx.y, column)[0];
  }

 private:
  static constexpr int splits = pooled_row_splits;
  static constexpr int block_k = k_tile * KTiles;
  static constexpr int warp_pixels = pooled_row_warp_pixels;

  using Vectors = Array<Array<u32, 4>, KTiles>;

  struct alignas(16) Shared {
    f32 pixel_sums[splits][8 * warp_size];  ///< By warp and channel.
    T pooled[8 * warp_size];
    f32 inbox[splits][4][4];  ///< The first quad's fragments, from each block.
    u64 barrier;
  };

  RABBET_INLINE static u32 address_of(const void* shared) { return __cvta_generic_to_shared(shared); }
  RABBET_INLINE static int warp() { return warp_index(); }
  RABBET_INLINE static int rank() { return blockIdx.x % splits; }

  RABBET_INLINE Vectors load_weights() const {
    const int column = min(int(blockIdx.x / splits * splits + warp()) * 8 + int(lane_index()) / 4, params.n - 1);
    const int k = rank() * block_k + threadIdx.x % 4 * 8;
    const u32* pairs = reinterpret_cast<const u32*>(params.b.address({column}) + k);
    Vectors own{};
    UNROLL for (int step = 0; step < KTiles; ++step) {
      if (k + k_tile * step < params.k) own[step] = load_vector<4>(pairs + k_tile / 2 * step);
    }
    return own;
  }

  /// A lane sums eight channels over its warp's share of the pixels, and then a thread finishes one channel.
  template <class Scale>
  RABBET_INLINE void pool(Shared& shared, Scale scale) const {
    const int first = rank() * block_k, end = min(first + block_k, params.k);
    const int own = min(first + 8 * int(lane_index()), end - 8);
    Array<T, 8> loaded[warp_pixels];
    UNROLL for (int i = 0; i < warp_pixels; ++i) {
      loaded[i] =
          load_vector<8>(params.a.address({int(blockIdx.y), min(i * splits + warp(), params.pixels - 1)}) + own);
    }
    __syncwarp();  // or ptxas saves registers by waiting for one load at a time
    Array<f32, 8> acc{};
    UNROLL for (int i = 0; i < warp_pixels; ++i) {
      UNROLL for (int c = 0; c < 8; ++c) acc[c] += i * splits + warp() < params.pixels ? to_compute(loaded[i][c]) : 0;
    }
    store_vector(&shared.pixel_sums[warp()][8 * lane_index()], acc);
    __syncthreads();

    f32 sum = 0;
    UNROLL for (int from = 0; from < splits; ++from) sum += shared.pixel_sums[from][threadIdx.x];
    const int channel = first + threadIdx.x;
    shared.pooled[threadIdx.x] = channel < end ? scale({sum}, channel)[0] : T{};
    __syncthreads();
  }

  /// Every row of the result is the same.
  RABBET_INLINE static Fragment multiply_all(const Shared& shared, const Vectors& own) {
    Fragment halves[2] = {};
    UNROLL for (int step = 0; step < KTiles; ++step) {
      const auto row = load_vector<4>(reinterpret_cast<const u32*>(shared.pooled + 32 * step + threadIdx.x % 4 * 8));
      UNROLL for (int i = 0; i < 4; i += 2) {
        mma_m16n8k16<T>(halves[i / 2], {row[i], row[i], row[i + 1], row[i + 1]}, own[step][i], own[step][i + 1]);
      }
    }
    return {halves[0][0] + halves[1][0], halves[0][1] + halves[1][1], 0, 0};
  }
};
