// Weights of 2, 4 or 8 bits in the order that PackedLayout describes, and their way into a tensor core's operands.
//
// The tensor cores multiply code - zero, which is exact. The sums of each K tile are then scaled in f32, so neither a
// weight nor a scale is ever rounded. Rows in f32 are split into three terms of bf16.
#pragma once

#include "backends/cuda/codegen/device/mma_sync.cuh"
#include "backends/cuda/codegen/device/split_f32.cuh"
#include "backends/cuda/few_rows/device/params.h"

template <class Half>
RABBET_INLINE u32 fma_x2(u32 a, u32 b, u32 c) {
  if constexpr (is_same<Half, f16>)
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

/// Turns two codes at a time into 16-bit floats, less 2^(Bits - 1). A code is put into the significand of a power of
/// two, where it counts in ones, and that power is then subtracted (Kim et al., 2022).
template <class Half, int Bits>
class Codes {
 public:
  RABBET_INLINE static u32 centred(const Array<u32, 4>& words, int pair) {
    const u32 word = words[pair * Bits / 16];
    const int bit = pair * Bits % 16, place = bit % window;
    if constexpr (Bits <= window) {
      const u32 base = power(significand - place);
      return minus(inserted(word >> (bit - place), ((1 << Bits) - 1) << place, base),
                   twice(base + (1 << (Bits - 1) << place)));
    } else {
      // bf16 has room for half a byte. The halves become 128 + low and 2048 + 16 * high.
      const u32 low = inserted(word >> bit, 15, power(7)), high = inserted(word >> (bit + 4), 15, power(11));
      return fma_x2<Half>(low, twice(power(0)), minus(high, twice(power(11) + 16)));
    }
  }
  RABBET_INLINE static u32 minus(u32 a, u32 b) { return fma_x2<Half>(b, twice(power(0) | 0x8000), a); }
  RABBET_INLINE static u32 twice(u32 half) { return half * 0x10001; }

 private:
  static constexpr int significand = is_same<Half, f16> ? 10 : 7;
  static constexpr int window = is_same<Half, f16> ? 8 : 4;  ///< The bits that need no shift.

  RABBET_INLINE static u32 power(int exponent) { return ((1 << (14 - significand)) - 1 + exponent) << significand; }
  /// (word & mask) | base in each half. ptxas would take two instructions for two constants.
  RABBET_INLINE static u32 inserted(u32 word, u32 mask, u32 base) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(twice(mask)), "r"(twice(base)));
    return word;
  }
};

/// For rows of T. `Zero` is void where there are none.
template <class T, int Bits, int Block, class Scale, class Zero>
struct Packed {
  using Half = decltype([] {
    if constexpr (is_same<T, f16>)
      return f16{};
    else
      return bf16{};
  }());
  static constexpr bool has_zeros = !is_same<Zero, void>;
  using Stored = Word<has_zeros && is_same<Zero, f32> ? 4 : 2>;  ///< The bits of a zero.
  static constexpr PackedLayout layout{Bits, Block, sizeof(Scale), has_zeros ? sizeof(Stored) : 0};
  static constexpr int step_k = layout.step_k(), k_tiles = step_k / k_tile, blocks = layout.blocks();
  static constexpr int tile_blocks = Block < k_tile ? 2 : 1;  ///< In a K tile.
  static constexpr int terms = is_same<T, f32> ? f32_parts : 1;

  /// A lane's share of a step: the codes and zeros of its quad's column, and the scales of the columns that it sums.
  template <int Columns>
  struct Step {
    Array<u32, 4> codes;
    Array<Scale, Columns * blocks> scales;
    Array<Stored, has_zeros ? blocks : 1> zeros;

    RABBET_INLINE f32 scale(int tile, int block, int column = 0) const {
      return to_compute(scales[column * blocks + tile * k_tile / Block + block]);
    }
    RABBET_INLINE u32 zero(int tile) const {
      const int first = tile * k_tile / Block;
      return own_block() == 0 ? zeros[first] : zeros[first + tile_blocks - 1];
    }
    /// Code - zero for the lane's 8 K of a tile.
    RABBET_INLINE Array<u32, 4> pairs(int tile) const {
      using Convert = Codes<Half, Bits>;
      Array<u32, 4> pairs;
      UNROLL for (int i = 0; i < 4; ++i) {
        pairs[i] = Convert::centred(codes, 4 * tile + i);
        if constexpr (has_zeros) pairs[i] = Convert::minus(pairs[i], Convert::twice(zero(tile)));
      }
      return pairs;
    }
  };

  /// Steps are counted over all tiles of columns.
  template <int Columns>
  RABBET_INLINE static Step<Columns> load(const PackedOperands& from, Index step, int first_column) {
    Step<Columns> own;
    own.codes = load_vector<4>(static_cast<const u32*>(from.codes) + 4 * (step * warp_size + Index(lane_index())));
    own.scales =
        load_vector<Columns * blocks>(static_cast<const Scale*>(from.scales) + (8 * step + first_column) * blocks);
    if constexpr (has_zeros)
      own.zeros =
          load_vector<blocks>(static_cast<const Stored*>(from.zeros) + (8 * step + Index(lane_index() / 4)) * blocks);
    return own;
  }

  /// Eight elements of a row, as terms that add up to them, the largest first.
  using Terms = Array<Array<u32, 4>, terms>;
  RABBET_INLINE static Terms split(const Array<T, 8>& values) {
    if constexpr (terms == 1) {
      return bits_as<Terms>(values);
    } else {
      // An infinity leaves NaN as its remainder.
      const auto has_rest = [](f32 value) { return fabsf(value) < 0x1.ffp127f; };
      Terms split;
      UNROLL for (int i = 0; i < 4; ++i) {
        const auto parts = split_pair(values[2 * i], values[2 * i + 1]);
        const u32 kept = (has_rest(values[2 * i]) ? 0xffff : 0) | (has_rest(values[2 * i + 1]) ? 0xffff0000 : 0);
        UNROLL for (int term = 0; term < terms; ++term) split[term][i] = term == 0 ? parts[0] : parts[term] & kept;
      }
      return split;
    }
  }

  /// A K tile of two blocks takes two turns. In each, the other block's lanes give zeros for the row.
  RABBET_INLINE static u32 within(int block, u32 pair) { return own_block() == block ? pair : 0; }
  RABBET_INLINE static int own_block() { return lane_index() % 4 * tile_blocks / 4; }
};
