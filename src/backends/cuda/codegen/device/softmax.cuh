// Flash attention's online softmax, over scores that arrive a tile of keys at a time in a warp with 16 queries.
// Each row keeps a running maximum and sum, and its output is rescaled when the maximum grows.
#pragma once

#include "backends/cuda/codegen/device/mma_sync.cuh"

template <int Keys>
using Scores = Array<Fragment, Keys / 8>;

/// The column of a lane's score within the tile.
RABBET_INLINE int key_of(int fragment, int i) { return fragment * 8 + threadIdx.x % 4 * 2 + i % 2; }

/// A lane's part of the bias for one tile. It has one row if that is `AlikeForQueries`.
/// One that `Fills` takes the place of the scores that it hides, so that a NaN among them does not show.
template <int Keys, class Bias, Access How, bool AlikeForQueries, bool Fills>
struct TileBias {
  static constexpr int rows = AlikeForQueries ? 1 : 2;
  Array<Bias, 2> pairs[Keys / 8][rows];

  /// `lines` point at the tile's first key. Keys from `count` on repeat the last.
  RABBET_INLINE void load(const Array<const Bias*, 2>& lines, Index stride, int count) {
    UNROLL for (int i = 0; i < Keys / 8 * rows; ++i) {
      const Bias* line = lines[i % rows];
      const int key = key_of(i / rows, 0);
      pairs[i / rows][i % rows] =
          How == Access::vector
              ? load_vector<2>(line + (count == Keys ? key : min(key, (count - 1) & ~1)))
              : Array<Bias, 2>{line[min(key, count - 1) * stride], line[min(key + 1, count - 1) * stride]};
    }
  }

  RABBET_INLINE f32 added_to(f32 score, int fragment, int i) const {
    const f32 bias = to_compute(pairs[fragment][i / 2 % rows][i % 2]);
    if constexpr (Fills) return bias <= hiding_bias ? bias : score + bias;
    return score + bias;
  }
};

template <int Keys, Access How, bool AlikeForQueries, bool Fills>
struct TileBias<Keys, void, How, AlikeForQueries, Fills> {
  RABBET_INLINE void load(const Array<const void*, 2>&, Index, int) {}
};

template <bool ZeroForNan>
class OnlineSoftmax {
 public:
  /// Turns the scores of `count` keys into weights, relative to each row's largest score so far. Returns the factor
  /// for the two rows' earlier output.
  template <int Keys, class Bias, Access How, bool Alike, bool Fills>
  RABBET_INLINE Array<f32, 2> update(Scores<Keys>& scores, f32 scale,
                                     const TileBias<Keys, Bias, How, Alike, Fills>& bias, int count) {
    // A bias may be the lowest float, which would overflow in base 2.
    constexpr f32 early = is_same<Bias, void> ? log2_e : 1, late = is_same<Bias, void> ? 1 : log2_e;
    Array<f32, 2> largest = largest_, shift, decay;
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
      largest[row] = warp_reduce<row_lanes>(largest[row], [](f32 a, f32 b) { return greater(a, b); });
      shift[row] = largest[row] == lowest<f32>() ? 0 : largest[row];  // all masked so far is not yet NaN
      decay[row] = ex2_approx(late * (largest_[row] - shift[row]));
      total_[row] *= decay[row];
    }
    largest_ = largest;
    UNROLL for (int f = 0; f < Keys / 8; ++f) {
      if (f / 2 * 16 >= count) {
        scores[f] = {};
        continue;
      }
      UNROLL for (int i = 0; i < 4; ++i) total_[i / 2] += scores[f][i] =
          ex2_approx(late * (scores[f][i] - shift[i / 2]));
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
    const f32 total = warp_sum<row_lanes>(total_[row]);
    return {__frcp_rn(total), !(total > 0)};
  }

 private:
  static constexpr int row_lanes = 4;

  Array<f32, 2> largest_{lowest<f32>(), lowest<f32>()};
  Array<f32, 2> total_{};  ///< Of this lane's keys.
};

/// Two accumulator fragments side by side have the layout of an A fragment for 16 keys.
template <class T, int Fragments>
RABBET_INLINE Array<u32, 4> as_a_fragment(const Array<Fragment, Fragments>& weights, int part) {
  Array<u32, 4> a;
  UNROLL for (int i = 0; i < 4; ++i) {
    const Fragment& from = weights[2 * part + i / 2];
    a[i] = cvt_rn_x2<T>(from[i % 2 * 2], from[i % 2 * 2 + 1]);
  }
  return a;
}

/// For the rows `row` and `row + 8` of a bias, or the last row where they do not exist.
template <class Bias, int Rank>
RABBET_INLINE Array<const Bias*, 2> bias_lines(const Operand<const Bias, Rank>& bias, Index offset, Index row,
                                               Index rows, Index key) {
  if constexpr (is_same<Bias, void>) {
    return {};
  } else {
    const Bias* first = bias.data + offset + key * bias.stride(Rank - 1);
    return {first + min(row, rows - 1) * bias.stride(Rank - 2), first + min(row + 8, rows - 1) * bias.stride(Rank - 2)};
  }
}
