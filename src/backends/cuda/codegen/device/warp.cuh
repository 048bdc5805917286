// A thread's place in its warp, and exchanges between lanes. Every lane must take part in an exchange.
#pragma once

#include "backends/cuda/codegen/device/params.h"

RABBET_INLINE u32 lane_index() { return threadIdx.x % warp_size; }
RABBET_INLINE u32 warp_index() { return threadIdx.x / warp_size; }

/// Marks a value as the same in every lane. It also stops ptxas from rereading a slow special register in every loop.
RABBET_INLINE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

/// Exchanges a value of any size. `move` shuffles one 32-bit word.
template <class T, class Move>
RABBET_INLINE T shuffled(T value, Move move) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
  UNROLL for (u32& word : words) word = move(word);
  memcpy(&value, words, sizeof value);
  return value;
}

/// That of the lane whose index differs from this one's in the bits of `distance`.
template <class T>
RABBET_INLINE T shfl_xor(T value, int distance) {
  return shuffled(value, [&](u32 word) { return __shfl_xor_sync(~0u, word, distance); });
}

/// Leaves each run of so many lanes, a power of two, with the combination of its values.
template <int Lanes, class T, class Combine>
RABBET_INLINE T warp_reduce(T value, Combine combine) {
  UNROLL for (int distance = 1; distance < Lanes; distance *= 2) value = combine(value, shfl_xor(value, distance));
  return value;
}

template <int Lanes>
RABBET_INLINE f32 warp_sum(f32 value) {
  return warp_reduce<Lanes>(value, [](f32 a, f32 b) { return a + b; });
}

/// `__syncthreads` for some of a CTA's warps, which have a barrier from 1 up to themselves.
template <u32 Warps>
RABBET_INLINE void bar_sync(u32 barrier = 1) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Warps * warp_size) : "memory");
}
