#pragma once

#include "backends/cuda/codegen/device/warp.cuh"

/// Neighbouring lanes of a warp that share a pixel's channels, to take sums over them. The block's teams divide among
/// them the pixels that lie in shared memory. `Place` gives the address of a pixel's result, or null.
template <class T, int Channels, int Vector, int Members, int Threads, class Place>
struct PixelTeam {
  static constexpr int lanes = Channels / Members;

  const T* pixels;
  int count;
  Place place;

  /// Of a thread's i-th value. The members' vectors are interleaved.
  RABBET_INLINE static int channel_of(int i) { return i * Members + threadIdx.x % Members * Vector; }

  template <Access How, class U>
  RABBET_INLINE static Pack<U, lanes> load(const Operand<const U, 1>& from) {
    Pack<Pack<U, Vector>, lanes / Vector> vectors;
    const Index stride = How == Access::vector ? 1 : from.stride(0);
    UNROLL for (int i = 0; i < lanes; i += Vector) {
      vectors[i / Vector] = load_lanes<How, Vector>(from.data + channel_of(i) * stride, stride, Vector);
    }
    return bits_as<Pack<U, lanes>>(vectors);
  }

  RABBET_INLINE static f32 sum(f32 part) { return sum_across_lanes<Members>(part); }

  /// `body` turns a thread's values into its results.
  template <class Body>
  RABBET_INLINE void for_each_pixel(Body body) const {
    __syncthreads();
    const int within_warp = lane_index() / Members;
    // A warp stays together for its shuffles, so spare teams redo the last pixel.
    NO_UNROLL for (int pixel = threadIdx.x / Members; pixel - within_warp < count; pixel += Threads / Members) {
      const auto results =
          body(load<Access::vector>(Operand<const T, 1>{pixels + lesser(pixel, count - 1) * Channels}));
      auto* const to = pixel < count ? place(pixel) : nullptr;
      if (to == nullptr) continue;
      UNROLL for (int i = 0; i < lanes; i += Vector) { store_vector(to + channel_of(i), vector_at(results, i)); }
    }
  }

  template <class U>
  RABBET_INLINE static Pack<U, Vector> vector_at(const Pack<U, lanes>& values, int first) {
    return bits_as<Pack<Pack<U, Vector>, lanes / Vector>>(values)[first / Vector];
  }
};
