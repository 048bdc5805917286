#pragma once

#include "backends/cuda/codegen/device/warp.cuh"

/// Neighbouring lanes of a warp that share a pixel's channels, to take sums over them. A block's reducers divide
/// the pixels that lie in shared memory. `Place` gives the address of a pixel's result, or null.
template <class T, int Channels, int Vector, int PixelThreads, int Threads, class Place>
struct PixelReducer {
  static constexpr int vector_width = Channels / PixelThreads;

  const T* pixels;
  int count;
  Place place;

  /// Of a thread's i-th value. The threads' vectors are interleaved.
  RABBET_INLINE static int channel_of(int i) { return i * PixelThreads + threadIdx.x % PixelThreads * Vector; }

  template <Access How, class U>
  RABBET_INLINE static Array<U, vector_width> load(const Operand<const U, 1>& from) {
    Array<Array<U, Vector>, vector_width / Vector> vectors;
    const Index stride = How == Access::vector ? 1 : from.stride(0);
    UNROLL for (int i = 0; i < vector_width; i += Vector) {
      vectors[i / Vector] = load_elements<How, Vector>(from.data + channel_of(i) * stride, stride, Vector);
    }
    return bits_as<Array<U, vector_width>>(vectors);
  }

  RABBET_INLINE static f32 sum(f32 part) { return warp_sum<PixelThreads>(part); }

  /// `body` turns a thread's values into its results.
  template <class Body>
  RABBET_INLINE void for_each_pixel(Body body) const {
    __syncthreads();
    const int within_warp = lane_index() / PixelThreads;
    // A warp stays together for its shuffles, so spare reducers redo the last pixel.
    NO_UNROLL for (int pixel = threadIdx.x / PixelThreads; pixel - within_warp < count;
                   pixel += Threads / PixelThreads) {
      const auto results =
          body(load<Access::vector>(Operand<const T, 1>{pixels + lesser(pixel, count - 1) * Channels}));
      auto* const to = pixel < count ? place(pixel) : nullptr;
      if (to == nullptr) continue;
      UNROLL for (int i = 0; i < vector_width; i += Vector) { store_vector(to + channel_of(i), vector_at(results, i)); }
    }
  }

  template <class U>
  RABBET_INLINE static Array<U, Vector> vector_at(const Array<U, vector_width>& values, int first) {
    return bits_as<Array<Array<U, Vector>, vector_width / Vector>>(values)[first / Vector];
  }
};
