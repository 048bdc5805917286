// Reductions over the pixels of groups of channels, where channels are last: group norm and instance norm.
//
// A group may be a few bytes of each pixel. So a cluster takes a slab of one image: some whole groups that fill
// sectors. A thread has 8 channels of some pixels, and a total for each channel. Those are merged in a fixed order:
// over the warp, over the CTA and each group's channels, and then over the cluster.
#pragma once

#include "backends/cuda/codegen/device/mbarrier.cuh"
#include "backends/cuda/generated/device/reduce.cuh"

struct Slabs {
  FastDivmod slabs;  ///< Of an image.
  i64 pixels;
};

/// It takes RowReducer's place. A tensor's axes are the images, the groups, a group's channels and the pixels. Its
/// access is `broadcast` if it is the same for all pixels. With `Turns` above 0, a thread holds so many pixels.
template <int GroupSize, int SlabSize, int Ctas, int Turns>
class SlabReducer {
 public:
  static constexpr int vector_width = 8, width = 8;
  static constexpr int depth = Turns > 0 ? Turns : chunks_in_flight;
  template <class T>
  using Tensor = Operand<T, 4>;

  struct Chunk {
    int turn;
    Index index;
    int count;

    RABBET_INLINE Index position(int /*e*/) const { return index; }
  };

  RABBET_INLINE explicit SlabReducer(const Slabs& slabs) : pixels_(slabs.pixels) {
    image_ = slabs.slabs.divide(blockIdx.x / Ctas);
    channel_ = (blockIdx.x / Ctas - image_ * Index(slabs.slabs.value)) * SlabSize + own_channel();
    if constexpr (Ctas > 1) {
      if (threadIdx.x < slab_most_merges) mbarrier(threadIdx.x).init(1);
      fence_mbarrier_init<true>();
    }
  }

  RABBET_INLINE static int row_of(int e) { return e; }
  RABBET_INLINE static bool has_results() { return true; }

  template <class Body>
  RABBET_INLINE void for_each_chunk(Body body) const {
    constexpr int step = Ctas * slab_threads / lanes;
    Index first = (rank() * slab_threads + threadIdx.x) / lanes;
    do {
      UNROLL for (int turn = 0; turn < depth; ++turn, first += step)
          body(Chunk{turn, min(first, pixels_ - 1), first < pixels_ && is_active() ? vector_width : 0});
    } while (Turns == 0 && first < pixels_);
  }

  template <Access How, class T>
  RABBET_INLINE Array<T, 8> load(const Tensor<const T>& from, const Chunk& chunk) const {
    if constexpr (How == Access::vector) return load_vector<8>(address(from, 0, chunk.index));
    Array<T, 8> values;
    UNROLL for (int e = 0; e < 8; ++e) values[e] = *address(from, e, How == Access::broadcast ? 0 : chunk.index);
    return values;
  }

  template <Access How, class T>
  RABBET_INLINE Array<Array<T, 8>, depth> hold(const Tensor<const T>& from) const {
    Array<Array<T, 8>, depth> held;
    for_each_chunk([&](const Chunk& chunk) {
      held[chunk.turn] = How == Access::broadcast && chunk.turn > 0 ? held[0] : load<How>(from, chunk);
    });
    return held;
  }

  template <Access How, class T>
  RABBET_INLINE void store(const Tensor<T>& to, const Chunk& chunk, const Array<T, 8>& values) const {
    if (chunk.count == 0) return;
    if constexpr (How == Access::vector) return store_vector(address(to, 0, chunk.index), values);
    UNROLL for (int e = 0; e < 8; ++e) * address(to, e, chunk.index) = values[e];
  }

  /// For tensors with one value a group.
  template <Access How, class T>
  RABBET_INLINE Array<T, 8> load(const Tensor<const T>& from) const {
    Array<T, 8> values;
    UNROLL for (int e = 0; e < 8; ++e) values[e] = e > 0 && shares_group(e) ? values[e - 1] : *address(from, e, 0);
    return values;
  }

  template <Access How, class T>
  RABBET_INLINE void store(const Tensor<T>& to, const Array<T, 8>& values) const {
    if (rank() > 0 || threadIdx.x >= SlabSize / 8) return;
    UNROLL for (int e = 0; e < 8; ++e) {
      if ((channel_ + e) % GroupSize == 0) *address(to, e, 0) = values[e];
    }
  }

  /// Leaves every thread with the totals of its channels' groups.
  template <class Total>
  RABBET_INLINE void merge(Array<Total, 8>& totals, Partial* /*unused*/) const {
    constexpr int warps = slab_threads / warp_size, groups = SlabSize / GroupSize, parts = SlabSize / run;
    __shared__ __align__(16) f32 of_warps[slab_most_merges][parts * warps], of_ctas[slab_most_merges][groups][Ctas];
    const int turn = merges_++;
    const auto as_total = [](f32 value) { return bits_as<Total>(value); };
    UNROLL for (int e = 0; e < 8; e += run) {
      UNROLL for (int other = 1; other < run; ++other) totals[e].merge(totals[e + other]);
      UNROLL for (int distance = lanes; distance < warp_size; distance *= 2) totals[e].merge(
          shfl_xor(totals[e], distance));
      if (lane_index() < SlabSize / 8)
        of_warps[turn][(own_channel() + e) / run * warps + warp_index()] = bits_as<f32>(totals[e]);
    }
    if (Ctas > 1 && threadIdx.x == 0) mbarrier(turn).arrive_expect_tx(sizeof of_ctas[0]);
    __syncthreads();

    // Half a warp merges a group.
    constexpr int terms = GroupSize / run * warps;
    UNROLL for (int first = 0; first < groups; first += 2 * warps) {
      const int group = first + threadIdx.x / 16, lane = threadIdx.x % 16;
      Total total;
      UNROLL for (int i = 0; i < terms; i += 16) {
        if (i + lane < terms) total.merge(as_total(of_warps[turn][min(group, groups - 1) * terms + i + lane]));
      }
      UNROLL for (int distance = 1; distance < 16; distance *= 2) total.merge(shfl_xor(total, distance));
      if (group >= groups || lane >= Ctas) continue;
      f32* const place = &of_ctas[turn][group][rank()];
      if constexpr (Ctas == 1)
        *place = bits_as<f32>(total);
      else
        st_async(mapa(lane, __cvta_generic_to_shared(place)), {mapa(lane, mbarrier(turn).address)},
                 bits_as<f32>(total));
    }
    if constexpr (Ctas == 1)
      __syncthreads();
    else
      mbarrier(turn).template wait<true>(0);

    UNROLL for (int e = 0; e < 8; ++e) {
      totals[e] = e > 0 && shares_group(e) ? totals[e - 1] : Total{};
      if (e > 0 && shares_group(e)) continue;
      const Array<f32, Ctas> all = load_vector<Ctas>(of_ctas[turn][(own_channel() + e) / GroupSize]);
      UNROLL for (int cta = 0; cta < Ctas; ++cta) totals[e].merge(as_total(all[cta]));
    }
  }

 private:
  static constexpr int lanes = slab_lanes(SlabSize);
  /// So many neighbouring channels are sure to have one group.
  static constexpr int run = (GroupSize & -GroupSize) < 8 ? GroupSize & -GroupSize : 8;

  RABBET_INLINE static bool shares_group(int e) { return e % run != 0; }
  RABBET_INLINE static int rank() { return blockIdx.x % Ctas; }
  RABBET_INLINE static bool is_active() { return threadIdx.x % lanes < SlabSize / 8; }
  RABBET_INLINE static int own_channel() { return min(int(threadIdx.x % lanes), SlabSize / 8 - 1) * 8; }
  RABBET_INLINE static Mbarrier mbarrier(int merge) {
    __shared__ u64 barriers[slab_most_merges];
    return {u32(__cvta_generic_to_shared(barriers + merge))};
  }

  template <class T>
  RABBET_INLINE T* address(const Tensor<T>& tensor, int e, Index pixel) const {
    const u32 channel = channel_ + e;
    return tensor.address({image_, Index(channel / GroupSize), Index(channel % GroupSize), pixel});
  }

  Index pixels_, image_, channel_;
  mutable int merges_ = 0;
};
