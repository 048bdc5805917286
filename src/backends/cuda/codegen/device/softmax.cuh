// Flash attention's online softmax, over scores that arrive a tile of keys at a time in a warp with 16 queries.
// Each row keeps a sum of weights relative to a large score of its own, and its output is rescaled when that changes.
// Any score serves for which no weight overflows, so most tiles need no maximum and no rescaling.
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

/// Two accumulator fragments side by side have the layout of an A fragment for 16 keys.
template <int Keys>
using Weights = Array<Array<u32, 4>, Keys / 16>;

template <class T, bool ZeroForNan>
class OnlineSoftmax {
 public:
  /// The weights for the scores of `count` keys. `rescale` may be given a factor for each of the two rows' output.
  /// In f32 they are laid out as the scores are. The bias of a tile that `is_plain` is 0, and is not read.
  template <int Keys, class Bias, Access How, bool Alike, bool Fills, class Rescale>
  RABBET_INLINE auto weigh(Scores<Keys>& scores, f32 scale, const TileBias<Keys, Bias, How, Alike, Fills>& bias,
                           bool is_first, int count, Rescale rescale, bool is_plain = false) {
    constexpr bool has_bias = !is_same<Bias, void>;
    if constexpr (has_bias) {
      if (is_plain)
        for_each_score(scores, count, [&](f32& score, int, int) { score = __fmul_rn(score, scale); });
      else
        for_each_score(scores, count, [&](f32& score, int f, int i) { score = bias.added_to(score * scale, f, i); });
    }
    // A bias may be the lowest float, which would overflow in base 2.
    const f32 to_base_2 = has_bias ? log2_e : scale * log2_e;
    Array<f32, 2> factors{to_base_2, to_base_2}, shifts = largest_, sums;
    Weights<Keys> weights;
    Scores<Keys> powers;
    const auto exponentiate = [&] {
      powers = {};
      sums = {-0.f, -0.f};
      for_each_score(scores, count, [&](f32 score, int f, int i) {
        const f32 factor = factors[i / 2], shift = shifts[i / 2];
        sums[i / 2] += powers[f][i] = ex2_approx(has_bias ? (score - shift) * factor : fmaf(score, factor, -shift));
      });
      UNROLL for (int i = 0; i < Keys / 4 && !is_same<T, f32>; ++i) weights[i / 4][i % 4] =
          cvt_rn_x2<T>(powers[i / 2][i % 2 * 2], powers[i / 2][i % 2 * 2 + 1]);
    };

    // A row's own scores alone decide its bits: the warp's other rows may be a tail that holds anything.
    Array<u32, 2> overflows{~0u, ~0u};
    if (!is_first && count == Keys) {
      exponentiate();
      UNROLL for (int row = 0; row < 2; ++row) overflows[row] = __ballot_sync(~0u, !(sums[row] <= most_weight));
    }
    if ((overflows[0] | overflows[1]) != 0) {
      const u32 own_lanes = 15u << (lane_index() & 28);
      const Array<bool, 2> grows{(overflows[0] & own_lanes) != 0, (overflows[1] & own_lanes) != 0};
      Array<f32, 2> largest = largest_, decay;
      for_each_score(scores, count, [&](f32& score, int f, int i) {
        if (!has_bias) score = __fmul_rn(score, grows[i / 2] ? to_base_2 : 1);  // so that the largest gives exactly 1
        if (count < Keys && key_of(f, i) >= count) score = lowest<f32>();
        largest[i / 2] = greater(largest[i / 2], score);
      });
      UNROLL for (int row = 0; row < 2; ++row) {
        largest[row] = warp_reduce<row_lanes>(largest[row], [](f32 a, f32 b) { return greater(a, b); });
        if (!grows[row]) largest[row] = largest_[row];
        if (grows[row] && !has_bias) factors[row] = 1;
        shifts[row] = largest[row] == lowest<f32>() ? 0 : largest[row];  // all masked so far is not yet NaN
        decay[row] = ex2_approx((has_bias ? log2_e : 1) * (largest_[row] - shifts[row]));
        total_[row] = __fmul_rn(total_[row], decay[row]);
      }
      largest_ = largest;
      if (!is_first) rescale(decay);
      exponentiate();
    }
    UNROLL for (int row = 0; row < 2; ++row) total_[row] += sums[row];
    if constexpr (is_same<T, f32>)
      return powers;
    else
      return weights;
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
  static constexpr f32 most_weight = 1024;

  /// In the runs of 16 keys that hold any of the first `count`.
  template <int Fragments, class Body>
  RABBET_INLINE static void for_each_score(Array<Fragment, Fragments>& scores, int count, Body body) {
    UNROLL for (int f = 0; f < Fragments; ++f) {
      if (f / 2 * 16 >= count) break;
      UNROLL for (int i = 0; i < 4; ++i) body(scores[f][i], f, i);
    }
  }

  Array<f32, 2> largest_{lowest<f32>(), lowest<f32>()};
  Array<f32, 2> total_{};  ///< Of this lane's keys.
};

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
