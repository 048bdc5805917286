// Between a BlockFormat's operands, the order that PackedLayout describes, and floats.
#pragma once

#include "backends/cuda/few_rows/device/packed.cuh"

RABBET_INLINE Index thread_in_grid() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

/// A thread makes one word of a lane. What lies outside the matrix is zero.
template <int Bits>
RABBET_INLINE void pack_codes(const PackParams& p, u32* to) {
  const Index own = thread_in_grid();
  if (own >= Index(p.places.count)) return;
  const Coords<4> at = p.places.coords(own);
  const Index column = 8 * at[0] + at[2];
  const int lane = at[3] / 4, first_pair = at[3] % 4 * 16 / Bits;
  u32 word = 0;
  UNROLL for (int i = 0; i < 16 / Bits; ++i) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int pair = first_pair + i;
      const Index bit = (at[1] * p.step_k + pair / 4 * k_tile + 8 * lane + pair % 4 * 2 + half) * Bits;
      if (column >= p.n || bit / 8 >= p.row_size) continue;
      const u32 byte = static_cast<const u8*>(p.from)[column * p.row_size + bit / 8];
      word |= (byte >> bit % 8 & ((1 << Bits) - 1)) << (16 * half + i * Bits);
    }
  }
  to[own] = word;
}

/// The same for one scale or zero, less `centre`.
template <class From, class To>
RABBET_INLINE void pack_parameters(const PackParams& p, int centre, To* to) {
  const Index own = thread_in_grid();
  if (own >= Index(p.places.count)) return;
  const Coords<4> at = p.places.coords(own);
  const Index column = 8 * at[0] + at[2], block = at[1] * p.step_k / p.block + at[3];
  f32 value = 0;
  if (column < p.n && block < p.row_size)
    value = f32(to_compute(static_cast<const From*>(p.from)[column * p.row_size + block])) - centre;
  to[own] = to_storage<To>(value);
}

/// A warp takes one step of one tile. It loads before the wait, and each weight is rounded once.
template <class Format, class Zero, Access How, class T>
RABBET_INLINE void unpack(const UnpackParams& p, T* to) {
  const Index step = min(thread_in_grid() / warp_size, Index(p.steps.count) - 1);
  const auto own = Format::template load<1>(p.weights, step, lane_index() / 4);
  griddepcontrol_wait();
  const Coords<2> at = p.steps.coords(step);
  const Index column = 8 * at[0] + lane_index() / 4;
  if (column >= p.n || thread_in_grid() / warp_size != step) return;
  UNROLL for (int tile = 0; tile < Format::k_tiles; ++tile) {
    Array<u32, 4> pairs;
    UNROLL for (int i = 0; i < 4; ++i) pairs[i] = Codes<f16, Format::layout.bits>::centred(own.codes, 4 * tile + i);
    Array<f32, 8> values = to_compute(bits_as<Array<f16, 8>>(pairs));
    f32 zero = 0;
    if constexpr (Format::has_zeros) zero = to_compute(bits_as<Zero>(typename Format::Stored(own.zero(tile))));
    const f32 scale = Format::own_block() == 0 ? own.scale(tile, 0) : own.scale(tile, Format::tile_blocks - 1);
    UNROLL for (f32& value : values.elements) value = (value - zero) * scale;
    const Index k = at[1] * Format::step_k + tile * k_tile + lane_index() % 4 * 8;
    if (k < p.k)
      store_elements<How>(to + column * p.k + k, 1, How == Access::vector ? 8 : p.k - k, to_storage<T>(values));
  }
}
