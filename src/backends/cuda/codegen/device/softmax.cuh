// Attention's softmax, over scores that arrive a tile of keys at a time in the registers of a warp with 16 queries.
// Each row keeps a running maximum and sum, and its output is rescaled when the maximum grows.
#pragma once

#include "backends/cuda/codegen/device/warp_mma.cuh"

template <int Keys>
using Scores = Pack<Fragment, Keys / 8>;

/// The column of a lane's score within the tile.
RABBET_INLINE int key_of(int fragment, int i) { return fragment * 8 + threadIdx.x % 4 * 2 + i % 2; }

/// A lane's part of the bias for one tile. It has one row if that is `AlikeForQueries`.
/// One that `Fills` takes the place of the scores that it hides, so that a NaN among them does not show.
template <int Keys, class Bias, Access How, bool AlikeForQueries, bool Fills>
struct TileBias {
  static constexpr int rows = AlikeForQueries ? 1 : 2;
  Pack<Bias, 2> pairs[Keys / 8][rows];

  /// `lines` point at the tile's first key. Keys from `count` on repeat the last.
  RABBET_INLINE void load(const Pack<const Bias*, 2>& lines, Index stride, int count) {
    UNROLL for (int i = 0; i < Keys / 8 * rows; ++i) {
      const Bias* line = lines[i % rows];
      const int key = key_of(i / rows, 0);
      pairs[i / rows][i % rows] =
          How == Access::vector
              ? load_vector<2>(line + (count == Keys ? key : min(key, count - 2)))
              : Pack<Bias, 2>{line[min(key, count - 1) * stride], line[min(key + 1, count - 1) * stride]};
    }
  }

  RABBET_INLINE f32 added_to(f32 score, int fragment, int i) const {
    const f32 bias = widen(pairs[fragment][i / 2 % rows][i % 2]);
    if constexpr (Fills) return bias <= hiding_bias ? bias : score + bias;
    return score + bias;
  }
};

template <int Keys, Access How, bool AlikeForQueries, bool Fills>
struct TileBias<Keys, void, How, AlikeForQueries, Fills> {
  RABBET_INLINE void load(const Pack<const void*, 2>&, Index, int) {}
};

template <bool ZeroForNan>
class RunningSoftmax {
 public:
  /// Turns the products with `count` keys into weights, relative to each row's largest score so far. Returns the factor
  /// for the two rows' earlier output.
  template <int Keys, class Bias, Access How, bool Alike, bool Fills>
  RABBET_INLINE Pack<f32, 2> update(Scores<Keys>& scores, f32 scale,
                                    const TileBias<Keys, Bias, How, Alike, Fills>& bias, int count) {
    // A bias may be the lowest float, which would overflow in base 2.
    constexpr f32 early = is_same<Bias, void> ? log2_e : 1, late = is_same<Bias, void> ? 1 : log2_e;
    Pack<f32, 2> largest = largest_, shift, decay;
    UNROLL for (int f = 0; f < Keys / 8; ++f) {
      if (f / 2 * 16 >= count) break;
      UNROLL for (int i = 0; i < 4; ++i) {
        f32& score = scores[f][i];
        score *= scale * early;
        if constexpr (!is_same<Bias, void>) score = bias.added_to(score, f, i);
        if (count < Keys && key_of(f, i) >= count) score = lowest<f32>();
        largest[i / 2] = greater(largest[i / 2], score);
      }
    }
    UNROLL for (int row = 0; row < 2; ++row) {
      largest[row] = across_lanes<row_lanes>(largest[row], [](f32 a, f32 b) { return greater(a, b); });
      shift[row] = largest[row] == lowest<f32>() ? 0 : largest[row];  // all masked so far is not yet NaN
      decay[row] = quick_exp2(late * (largest_[row] - shift[row]));
      total_[row] *= decay[row];
    }
    largest_ = largest;
    UNROLL for (int f = 0; f < Keys / 8; ++f) {
      if (f / 2 * 16 >= count) {
        scores[f] = {};
        continue;
      }
      UNROLL for (int i = 0; i < 4; ++i) total_[i / 2] += scores[f][i] =
          quick_exp2(late * (scores[f][i] - shift[i / 2]));
    }
    return decay;
  }

  /// What turns a row's output into its result.
  struct Norm {
    f32 factor;
    bool is_void;
    RABBET_INLINE f32 operator()(f32 value) const { return ZeroForNan && is_void ? 0 : value * factor; }
  };

  RABBET_INLINE Norm norm(int row) const {
    const f32 total = sum_across_lanes<row_lanes>(total_[row]);
    return {__frcp_rn(total), !(total > 0)};
  }

 private:
  static constexpr int row_lanes = 4;

  Pack<f32, 2> largest_{lowest<f32>(), lowest<f32>()};
  Pack<f32, 2> total_{};  ///< Of this lane's keys.
};

/// Two result fragments side by side have just the layout of a left operand: that for 16 keys.
template <class T, int Fragments>
RABBET_INLINE Pack<u32, 4> as_left_operand(const Pack<Fragment, Fragments>& weights, int part) {
  Pack<u32, 4> a;
  UNROLL for (int i = 0; i < 4; ++i) {
    const Fragment& from = weights[2 * part + i / 2];
    a[i] = narrow_pair<T>(from[i % 2 * 2], from[i % 2 * 2 + 1]);
  }
  return a;
}

/// For the rows `row` and `row + 8` of a bias, or the last row where they do not exist.
template <class Bias, int Rank>
RABBET_INLINE Pack<const Bias*, 2> bias_lines(const Operand<const Bias, Rank>& bias, Index offset, Index row,
                                              Index rows, Index key) {
  if constexpr (is_same<Bias, void>) {
    return {};
  } else {
    const Bias* first = bias.data + offset + key * bias.stride(Rank - 1);
    return {first + min(row, rows - 1) * bias.stride(Rank - 2), first + min(row + 8, rows - 1) * bias.stride(Rank - 2)};
  }
}
