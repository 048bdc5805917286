// Products of 8-bit codes on tensor cores. A K of 32 takes the same bytes, registers and time as one of 16 in f16.
#pragma once

#include "backends/cuda/codegen/device/mma_sync.cuh"

/// Stands for a GEMM's element type, since its operands' signs may differ.
template <class A, class B>
struct Codes {
  u8 bits;
};

template <class A, class B>
struct SumOf<Codes<A, B>> {
  using Type = decltype(Compute<A>() * Compute<B>());
};

/// Tensor cores keep only about 14 bits of a sum of FP8 products, so each K tile's is added to a true f32 one.
template <class T>
constexpr bool needs_promotion = is_same<T, Codes<f8e4m3, f8e4m3>>;

/// c += a (16 x 32) * b (32 x 8).
template <class A, class B>
RABBET_INLINE void mma_m16n8k32(Codes<A, B>, Array<Sum<Codes<A, B>>, 4>& c, const Array<u32, 4>& a, u32 b0, u32 b1) {
#define MMA_CODES(sum, types, kind)                                      \
  asm("mma.sync.aligned.m16n8k32.row.col." sum "." types "." sum         \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(c[0]), kind(c[1]), kind(c[2]), kind(c[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<A, f8e4m3>) MMA_CODES("f32", "e4m3.e4m3", "+f");
  if constexpr (is_same<A, i8> && is_same<B, i8>) MMA_CODES("s32", "s8.s8", "+r");
  if constexpr (is_same<A, i8> && is_same<B, u8>) MMA_CODES("s32", "s8.u8", "+r");
  if constexpr (is_same<A, u8> && is_same<B, i8>) MMA_CODES("s32", "u8.s8", "+r");
  if constexpr (is_same<A, u8> && is_same<B, u8>) MMA_CODES("s32", "u8.u8", "+r");
#undef MMA_CODES
}
