// f32 on tensor cores. An operand is split into three bf16 parts, and six of their nine products are added.
//
// That takes the tensor cores as long as 3xTF32 does. But the parts hold all 24 bits, where two of TF32 hold 22, and
// the leading products are short enough to be added without truncation. Longer sums are truncated, so each K tile
// starts from zero, with its smallest products, and is then added in ordinary f32 (Ootomo and Yokota, 2022).
//
// Both operands are scaled up first, so that no part is subnormal. What then overflows, and an infinity, gives NaN or
// an infinity, and such results are worked out again in plain f32.
#pragma once

#include "backends/cuda/codegen/device/implicit_gemm.cuh"

constexpr f32 split_scale = 0x1p23f, split_unscale = 0x1p-46f;

/// Which part of A and of B each product takes, the smallest first. With two parts, the last three are 2^-16 exact.
constexpr int split_products = 6;
RABBET_INLINE constexpr int a_part(int product) { return 0x010120 >> 4 * product & 3; }
RABBET_INLINE constexpr int b_part(int product) { return 0x001102 >> 4 * product & 3; }

/// Each part of two values, as a pair of bf16.
template <int Parts = f32_parts>
RABBET_INLINE Array<u32, Parts> split_pair(f32 low, f32 high) {
  Array<u32, Parts> parts;
  UNROLL for (u32& part : parts.elements) {
    part = cvt_rn_x2<bf16>(low, high);
    low -= __uint_as_float(part << 16), high -= __uint_as_float(part & 0xffff0000);
  }
  return parts;
}

/// By part, the A fragments for 16 K.
using SplitFragments = Array<Array<u32, 4>, f32_parts>;

/// From 16 swizzled rows of 32 floats. A lane gets the columns i and i + 4 of each eight, so split weights are permuted
/// to match.
RABBET_INLINE SplitFragments split_fragments(u32 rows, u32 half) {
  SplitFragments fragments;
  UNROLL for (u32 eight = 0; eight < 2; ++eight) {
    const auto values = bits_as<Array<f32, 4>>(ldmatrix_x4<false>(matrix_row(rows, 2 * half + eight)));
    UNROLL for (u32 i = 0; i < 2; ++i) {
      const auto parts = split_pair(values[i] * split_scale, values[i + 2] * split_scale);
      UNROLL for (int part = 0; part < f32_parts; ++part) fragments[part][2 * eight + i] = parts[part];
    }
  }
  return fragments;
}

/// Of the high part within a column's split weights.
RABBET_INLINE u32 split_place(u32 k) {
  return k / split_k_tile * f32_parts * split_k_tile + k % split_k_tile / 8 * 8 + k % 4 * 2 + k / 4 % 2;
}

/// A weight that cannot be split has NaN for its high part, and its own bits in the others.
constexpr u16 unsplit_mark = 0x7fff;

/// A thread takes eight K of one column.
RABBET_INLINE void split_weights(const SplitParams& p, u16* split) {
  const Index own = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (own >= Index(p.vectors.count)) return;
  const Coords<3> at = p.vectors.coords(own);
  const u32 column = p.is_turned ? at[2] : at[1], first = 8 * (p.is_turned ? at[1] : at[2]);
  Array<Array<u16, 8>, f32_parts> parts;
  UNROLL for (u32 i = 0; i < 8; ++i) {
    const u32 tap = p.tap_k.divide(first + i), channel = first + i - tap * u32(p.tap_k.value);
    const f32 value =
        tap < p.taps && channel < p.channels ? *p.from.address({at[0], Index(column), Index(tap), Index(channel)}) : 0;
    Array<u32, f32_parts> made = split_pair(value * split_scale, 0);
    if (is_nan(__uint_as_float(made[0] << 16) * 0))
      made = {unsplit_mark, __float_as_uint(value) >> 16, __float_as_uint(value)};
    UNROLL for (int part = 0; part < f32_parts; ++part) parts[part][split_place(i)] = made[part];
  }
  u16* const to = split + (at[0] * p.columns + column) * p.k * f32_parts + split_place(first);
  UNROLL for (int part = 0; part < f32_parts; ++part) store_vector(to + part * split_k_tile, parts[part]);
}

/// Adds the terms [begin, end) of one result to `sum`, in plain f32.
RABBET_INLINE f32 plain_product(const GemmSource& source, TileCoord at, u32 begin, u32 end, f32 sum) {
  const Pixel corner = corner_of<3>(source, at);
  const u16* const weights =
      static_cast<const u16*>(source.b) + at.batch * source.b_batch_stride + at.column * source.b_stride;
  NO_UNROLL for (u32 k = begin; k < end && !is_nan(sum); ++k) {
    const Pixel step = step_to<3>(source, k);
    if (k - source.tap_k.divide(k) * u32(source.tap_k.value) >= source.channels || !is_inside<3>(source, corner, step))
      continue;
    const u16* const place = weights + split_place(k);
    const bf16 high{place[0]}, middle{place[split_k_tile]}, low{place[2 * split_k_tile]};
    const f32 weight = high.bits == unsplit_mark
                           ? __uint_as_float(u32(middle.bits) << 16 | low.bits)
                           : (to_compute(high) + (to_compute(middle) + to_compute(low))) * (1 / split_scale);
    sum = fmaf(static_cast<const f32*>(source.a)[corner.offset + step.offset], weight, sum);
  }
  return sum;
}
