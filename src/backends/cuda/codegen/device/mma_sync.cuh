// Warp-level tensor-core instructions, from sm_80 on.
#pragma once

#include "backends/cuda/codegen/device/warp.cuh"

/// A place in a batch of matrices.
struct TileCoord {
  u32 batch, row, column;
};

/// The address that a lane gives to move the `part`-th 16 columns of 16 swizzled rows, as an A fragment.
RABBET_INLINE u32 matrix_row(u32 box, u32 part) {
  const u32 lane = lane_index();
  return box + lane % 16 * box_row_bytes + ((2 * part + lane / 16) ^ lane % 8) * 16;
}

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

template <class T>
struct SumOf {
  using Type = f32;
};
/// What tensor cores add up products of `T` in.
template <class T>
using Sum = typename SumOf<T>::Type;

/// Of a 16 x 8 result, lane i holds columns 2 * (i % 4) and the next, in rows i / 4 and i / 4 + 8.
using Fragment = Array<f32, 4>;

/// Of one row's 16 columns, a lane has a `low` and a `high` pair. Neighbouring lanes swap one, so that each has four
/// adjacent columns and the row fills a whole sector.
template <class Pair>
RABBET_INLINE Array<Pair, 2> made_adjacent(Pair low, Pair high) {
  const bool odd = lane_index() % 2;
  const Pair other = shfl_xor(odd ? low : high, 1);
  return {odd ? other : low, odd ? high : other};
}

template <class S>
RABBET_INLINE Array<S, 4> made_adjacent(const Array<S, 4>& sums) {
  const auto pairs = bits_as<Array<float2, 2>>(sums);
  return bits_as<Array<S, 4>>(made_adjacent(pairs[0], pairs[1]));
}

/// The first of those four.
RABBET_INLINE u32 adjacent_column() { return (lane_index() & 1) * 8 + (lane_index() & 2) * 2; }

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

/// The same for a (16 x 8) and b (8 x 8) in TF32.
RABBET_INLINE void mma_m16n8k8(Fragment& c, const Array<u32, 4>& a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// The tensor cores would truncate.
RABBET_INLINE Array<u32, 4> cvt_rna_tf32(Array<u32, 4> values) {
  UNROLL for (u32& value : values.elements) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(value) : "f"(__uint_as_float(value)));
  return values;
}
