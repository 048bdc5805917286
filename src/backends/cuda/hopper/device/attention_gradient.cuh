// Attention's backward pass on wgmma, as two kernels, since atomics would give other bits on every run.
//
// The first keeps 64 queries and their result's gradient in each warpgroup, and streams the keys and values past them.
// It finds each query's softmax statistics online, as the forward pass did, and gives dQ. The second keeps keys and
// values, streams the queries with those statistics, and gives dK and dV. Its scores are transposed, so that in both
// the accumulators of one product are the A of the next.
#pragma once

#include "backends/cuda/hopper/device/attention_input.cuh"
#include "backends/cuda/hopper/device/pipeline.cuh"

/// `Bias` is void if there is none.
template <class T, bool OfKeys, u32 Warpgroups, u32 Size, bool Causal, class Bias>
struct AttentionGradient : AttentionGradientParams<T, Bias> {
  using Params = AttentionGradientParams<T, Bias>;
  using Params::queries, Params::keys, Params::tiles, Params::scale, Params::stages, Params::bias;
  static constexpr bool has_bias = !is_same<Bias, void>;
  using Statistics = QueryStatistics<has_bias>;
  static constexpr u32 rows = wgmma_m, boxes = (Size + box_columns - 1) / box_columns, width = boxes * box_columns;
  static constexpr u32 box_bytes = rows * box_row_bytes, operand_bytes = boxes * box_bytes;
  struct Config {
    static constexpr u32 warps = Warpgroups * warpgroup_warps, tile_warps = warps;
    static constexpr u32 stage_bytes = 2 * operand_bytes + (OfKeys ? box_alignment : 0);
    static constexpr bool multicast = false, ping_pong = false;
  };
  using Scores = Accumulators<rows>;
  using Fragments = Array<Array<u32, 4>, rows / mma_k>;

  RABBET_INLINE void operator()(Statistics* all_statistics) const {
    const u32 warp = uniform(warp_index()), warpgroup = warp / warpgroup_warps;
    Pipeline<Config> pipeline(stages);
    pipeline.init_barriers(warp);
    fence_mbarrier_init<false>();
    // Under a causal mask the last queries and the first keys take longest, and so start first.
    const u32 tile = OfKeys ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    Coords<4> head = tiles.coords(tile);
    const u32 first_of_cta = head[3] * Warpgroups * rows, first = first_of_cta + warpgroup * rows;
    const u32 row = first + warp % warpgroup_warps * warp_rows + lane_index() / 4;
    head[3] = 0;
    Statistics* const statistics = all_statistics + tiles.sizes[3].divide(tile) * Params::padded_queries;
    const u32 begin = OfKeys && Causal ? min(first_of_cta, (queries - 1) / rows * rows) : 0;
    const u32 end = OfKeys ? queries : Causal ? min(keys, first_of_cta + Warpgroups * rows) : keys;
    const u32 kept = pipeline.buffers() + warpgroup * 2 * operand_bytes;
    const Mbarrier kept_full = pipeline.spare(warpgroup * warpgroup_warps, 0);

    griddepcontrol_wait();
    if (warp % warpgroup_warps == 0 && elect_sync()) {
      kept_full.arrive_expect_tx(2 * operand_bytes);
      UNROLL for (u32 i = 0; i < 2; ++i)
          load_boxes<boxes>(Params::kept[i], kept + i * operand_bytes, box_bytes, kept_full, head, first);
    }
    // As in the forward pass, the first consumer issues the loads, and leaves a stage for slower warpgroups.
    Pipeline<Config> ahead = pipeline;
    u32 next = begin;
    const auto refill = [&] {
      if (warp != 0 || next >= end) return;
      produce(ahead, head, next, statistics);
      next += rows;
    };
    NO_UNROLL for (u32 i = Warpgroups > 1 ? 2 : 1; i < stages; ++i) refill();

    Array<Accumulators<width>, OfKeys ? 2 : 1> sums{};
    Rows own;
    if constexpr (!OfKeys) own.overlap = overlaps(head, row);
    __syncwarp();
    kept_full.wait(0);
    __builtin_assume(begin < end);
    NO_UNROLL for (u32 column = begin; column < end; column += rows, pipeline.advance()) {
      __syncwarp();
      pipeline.consumer_wait();
      if (Causal && Warpgroups > 1 && (OfKeys ? column < first : column > first)) {
        refill();
      } else {
        Scores scores, of_weights;
        multiply(scores, kept, pipeline.stage());
        multiply(of_weights, kept + operand_bytes, pipeline.stage() + operand_bytes);
        refill();
        wgmma_wait_group<1>();
        fence_operand(scores);
        finish_scores(scores, head, row, column, column == first);
        if constexpr (OfKeys)
          add_to_keys(sums, scores, of_weights, pipeline.stage());
        else
          add_to_queries(sums[0], own, scores, of_weights, pipeline.stage());
      }
      pipeline.consumer_release(pipeline.empty());
    }

    Array<f32, 2> factors{scale, scale};
    if constexpr (!OfKeys) factors = publish(own, statistics, row);
    store(sums[0], Params::out[0], head, row, factors);
    if constexpr (OfKeys) store(sums[1], Params::out[1], head, row, {1, 1});
  }

 private:
  /// Of a lane's two queries. The total is of its own keys.
  struct Rows {
    Array<f32, 2> shift{lowest<f32>(), lowest<f32>()}, total{}, overlap{};
  };

  RABBET_INLINE static u32 column_of(u32 i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }
  RABBET_INLINE static u32 half_of(u32 i) { return i % 4 / 2; }

  RABBET_INLINE void produce(Pipeline<Config>& pipeline, const Coords<4>& head, u32 row,
                             const Statistics* statistics) const {
    constexpr u32 statistics_bytes = OfKeys ? rows * sizeof(Statistics) : 0;
    pipeline.producer_acquire();
    if (elect_sync()) {
      pipeline.full().arrive_expect_tx(2 * operand_bytes + statistics_bytes);
      UNROLL for (u32 i = 0; i < 2; ++i) load_boxes<boxes>(Params::streamed[i], pipeline.stage() + i * operand_bytes,
                                                           box_bytes, pipeline.full(), head, row);
      if (OfKeys)
        cp_async_bulk_once(pipeline.stage() + 2 * operand_bytes, statistics + row, statistics_bytes, pipeline.full());
    }
    pipeline.advance();
  }

  /// The product of each query's result and its gradient.
  RABBET_INLINE Array<f32, 2> overlaps(const Coords<4>& head, u32 row) const {
    Array<f32, 2> sums{};
    UNROLL for (u32 half = 0; half < 2; ++half) {
      UNROLL for (u32 first = 0; first < Size; first += 32) {
        const u32 column = first + lane_index() % 4 * 8;
        const auto load = [&](const Operand<const T, 5>& from) {
          const Index line = min(row + 8 * half, queries - 1) * from.stride(3);
          return to_compute(load_vector<8>(from.data + from.offset(head) + line + min(column, Size - 8)));
        };
        const auto a = load(Params::result), b = load(Params::result_gradient);
        UNROLL for (u32 i = 0; i < 8; ++i) sums[half] += column < Size ? a[i] * b[i] : 0;
      }
      sums[half] = warp_sum<4>(sums[half]);
    }
    return sums;
  }

  /// Starts the product of kept rows and streamed ones, as a group of its own.
  RABBET_INLINE static void multiply(Scores& product, u32 kept, u32 streamed) {
    const auto part = [](u32 address, u32 k) {
      return SmemDescriptor<false>::at(address).after(k / 4 * box_bytes).at_k(k % 4);
    };
    undefine(product);
    wgmma_fence();
    Wgmma<T, rows>::template mma_async<false>(product, part(kept, 0), part(streamed, 0));
    UNROLL for (u32 k = 1; k * mma_k < Size; ++k) Wgmma<T, rows>::mma_async(product, part(kept, k), part(streamed, k));
    wgmma_commit_group();
  }

  RABBET_INLINE static void accumulate(Accumulators<width>& sums, Fragments& a, u32 streamed) {
    fence_operand(a), fence_operand(sums);
    wgmma_fence();
    UNROLL for (u32 k = 0; k < rows / mma_k; ++k)
        Wgmma<T, width>::mma_async(sums, a[k], SmemDescriptor<true>::at(streamed).at_k(k));
    wgmma_commit_group();
  }

  RABBET_INLINE static Fragments fragments_of(const Scores& values) {
    Fragments fragments;
    UNROLL for (u32 i = 0; i < rows / 4; ++i) fragments[i / 4][i % 4] = cvt_rn_x2<T>(values[2 * i], values[2 * i + 1]);
    return fragments;
  }

  /// Adds the bias, and hides keys. Without a bias the scores stay unscaled, and the scale is positive.
  RABBET_INLINE void finish_scores(Scores& scores, const Coords<4>& head, u32 row, u32 column, bool is_diagonal) const {
    const auto query = [&](u32 i) { return OfKeys ? column + column_of(i) : row + 8 * half_of(i); };
    const auto key = [&](u32 i) { return OfKeys ? row + 8 * half_of(i) : column + column_of(i); };
    if constexpr (has_bias) {
      const Bias* first = bias.data + bias.offset(head);
      UNROLL for (u32 i = 0; i < rows / 2; ++i) {
        const Bias addend = first[min(query(i), queries - 1) * bias.stride(3) + min(key(i), keys - 1) * bias.stride(4)];
        scores[i] = fmaf(scores[i], scale, to_compute(addend));
      }
    }
    const bool crosses_diagonal = Causal && (is_diagonal || (OfKeys && column < row / rows * rows));
    if (crosses_diagonal || (!OfKeys && column + rows > keys)) {
      UNROLL for (u32 i = 0; i < rows / 2; ++i) {
        if ((Causal && key(i) > query(i)) || (!OfKeys && key(i) >= keys)) scores[i] = lowest<f32>();
      }
    }
  }

  /// Without a bias, `shift` is in base 2 and scaled.
  RABBET_INLINE f32 weight_of(f32 score, f32 shift) const {
    return ex2_approx(has_bias ? (score - shift) * log2_e : fmaf(score, scale * log2_e, -shift));
  }

  RABBET_INLINE void add_to_queries(Accumulators<width>& sums, Rows& own, Scores& scores, Scores& of_weights,
                                    u32 stage) const {
    Array<f32, 2> largest{scores[0], scores[2]};
    UNROLL for (u32 i = 0; i < rows / 2; ++i) largest[half_of(i)] = fmaxf(largest[half_of(i)], scores[i]);
    UNROLL for (f32& value : largest.elements) value *= has_bias ? 1 : scale * log2_e;
    // Any shift serves under which no weight is large, so most tiles need no rescaling.
    constexpr f32 headroom = 3;
    if (__ballot_sync(~0u, largest[0] > own.shift[0] + headroom || largest[1] > own.shift[1] + headroom) != 0) {
      Array<f32, 2> decay;
      UNROLL for (u32 half = 0; half < 2; ++half) {
        const f32 shift =
            warp_reduce<4>(fmaxf(largest[half], own.shift[half]), [](f32 a, f32 b) { return fmaxf(a, b); });
        decay[half] = shift == own.shift[half] ? 1 : ex2_approx((own.shift[half] - shift) * (has_bias ? log2_e : 1));
        own.shift[half] = shift;
        own.total[half] *= decay[half];
      }
      UNROLL for (u32 i = 0; i < width / 2; ++i) sums[i] *= decay[half_of(i)];
    }
    Array<f32, 2> shifts, overlap = own.overlap;
    UNROLL for (u32 half = 0; half < 2; ++half) shifts[half] = own.shift[half] == lowest<f32>() ? 0 : own.shift[half];
    UNROLL for (u32 i = 0; i < rows / 2; ++i) own.total[half_of(i)] += scores[i] =
        weight_of(scores[i], shifts[half_of(i)]);
    wgmma_wait_group<0>();
    fence_operand(of_weights);
    UNROLL for (u32 i = 0; i < rows / 2; ++i) scores[i] *= of_weights[i] - overlap[half_of(i)];
    Fragments of_scores = fragments_of(scores);
    accumulate(sums, of_scores, stage);
    wgmma_wait_group<0>();
    fence_operand(of_scores), fence_operand(sums);
  }

  RABBET_INLINE void add_to_keys(Array<Accumulators<width>, 2>& sums, Scores& scores, Scores& of_weights,
                                 u32 stage) const {
    const auto* statistics = static_cast<const Statistics*>(__cvta_shared_to_generic(stage + 2 * operand_bytes));
    Array<f32, rows / 4> overlap;
    UNROLL for (u32 i = 0; i < rows / 2; i += 4) {
      const Array<Statistics, 2> pair = load_vector<2>(statistics + column_of(i));
      UNROLL for (u32 e = 0; e < 4; ++e) {
        scores[i + e] = weight_of(scores[i + e], pair[e % 2].shift);
        if constexpr (has_bias) scores[i + e] *= pair[e % 2].factor;
        overlap[i / 2 + e % 2] = pair[e % 2].overlap;
      }
    }
    wgmma_wait_group<0>();
    fence_operand(of_weights);
    UNROLL for (u32 i = 0; i < rows / 2; ++i) of_weights[i] = scores[i] * (of_weights[i] - overlap[i / 4 * 2 + i % 2]);
    Fragments weights = fragments_of(scores), of_scores = fragments_of(of_weights);
    fence_proxy_async();  // or the next statistics could overtake the loads of these
    fence_operand(of_scores), fence_operand(sums[0]);
    accumulate(sums[1], weights, stage + operand_bytes);
    accumulate(sums[0], of_scores, stage);
    wgmma_wait_group<0>();
    fence_operand(weights), fence_operand(of_scores), fence_operand(sums);
  }

  /// Stores the statistics, and returns what the sums of each query must be multiplied by. One that saw no key, or that
  /// does not exist, weighs nothing.
  RABBET_INLINE Array<f32, 2> publish(const Rows& own, Statistics* statistics, u32 row) const {
    Array<f32, 2> factors;
    UNROLL for (u32 half = 0; half < 2; ++half, row += 8) {
      const f32 total = warp_sum<4>(own.total[half]);
      const bool is_void = total == 0 || row >= queries;
      Statistics found{is_void ? highest<f32>() : own.shift[half], is_void ? 0 : own.overlap[half]};
      if constexpr (has_bias)
        found.factor = is_void ? 0 : 1 / total;
      else
        found.shift += is_void ? 0 : log2f(total);
      if (lane_index() % 4 == 0) statistics[row] = found;
      factors[half] = is_void ? 0 : scale / total;
    }
    return factors;
  }

  RABBET_INLINE void store(const Accumulators<width>& sums, const Operand<T, 5>& to, const Coords<4>& head, u32 row,
                           Array<f32, 2> factors) const {
    UNROLL for (u32 half = 0; half < 2; ++half, row += 8) {
      const auto scaled = [&](f32 sum) { return factors[half] == 0 ? 0 : sum * factors[half]; };
      UNROLL for (u32 first = 0; first < Size; first += 16) {
        const f32* acc = &sums[first / 2 + 2 * half];
        const auto four =
            made_adjacent(cvt_rn_x2<T>(scaled(acc[0]), scaled(acc[1])), cvt_rn_x2<T>(scaled(acc[4]), scaled(acc[5])));
        const u32 column = first + adjacent_column();
        if (to.data != nullptr && row < (OfKeys ? keys : queries) && column < Size)
          store_vector(to.data + to.offset(head) + row * to.stride(3) + column, bits_as<Array<T, 4>>(four));
      }
    }
  }
};
