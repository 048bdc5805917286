// Warp-level tensor-core instructions, from sm_80 on.
#pragma once

#include "backends/cuda/codegen/device/warp.cuh"

/// Four 8 x 8 matrices. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool Transposed>
RABBET_INLINE Array<u32, 4> ldmatrix_x4(u32 row) {
  Array<u32, 4> m;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row)
                 : "memory");
  }
  return m;
}

/// Of a 16 x 8 result, lane i holds columns 2 * (i % 4) and the next, in rows i / 4 and i / 4 + 8.
using Fragment = Array<f32, 4>;

/// c += a (16 x 16) * b (16 x 8).
template <class T>
RABBET_INLINE void mma_m16n8k16(Fragment& c, const Array<u32, 4>& a, u32 b0, u32 b1) {
#define MMA(type)                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
      "{%0, %1, %2, %3};"                                    \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<T, f16>)
    MMA("f16");
  else
    MMA("bf16");
#undef MMA
}
