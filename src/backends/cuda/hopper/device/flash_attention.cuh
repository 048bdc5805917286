// Flash attention on wgmma: softmax(q k^T * scale + bias) v in one pass, with q, k and v read where they lie.
//
// The kernel is persistent. A tile is 64 queries of one head for each warpgroup. The keys and values pass through the
// pipeline, `Keys` at a time, and it runs ahead into the next tile. The exponentials are the limit, so there is no
// producer warp to take registers: the first consumer issues the TMA loads too.
// With spans, tiles differ in their work, and with wide heads the queries stay in shared memory. A CTA then has one
// tile.
#pragma once

#include "backends/cuda/hopper/device/attention_input.cuh"
#include "backends/cuda/hopper/device/attention_output.cuh"
#include "backends/cuda/hopper/device/pipeline.cuh"

/// `Bias` is void if there is none.
template <class T, class Result, u32 Warpgroups, int Keys, u32 KeySize, u32 ValueSize, bool ZeroForNan, bool Counted,
          bool Spanned, class Bias, Access BiasAccess, bool BiasIsAlike, bool BiasFills>
struct FlashAttention : AttentionParams<Result, Bias> {
  using Params = AttentionParams<Result, Bias>;
  using Params::q, Params::k, Params::v, Params::tiles, Params::out, Params::bias, Params::queries;
  using Params::stages, Params::scale, Params::spans;

  static constexpr u32 key_boxes = (KeySize + box_columns - 1) / box_columns;
  static constexpr u32 value_boxes = (ValueSize + box_columns - 1) / box_columns;
  static constexpr u32 k_tiles = (KeySize + mma_k - 1) / mma_k, width = value_boxes * box_columns;
  static constexpr u32 box_bytes = Keys * box_row_bytes, query_box_bytes = wgmma_m * box_row_bytes;
  static constexpr bool holds_query = KeySize <= widest_held_head && ValueSize <= widest_held_head;
  struct Config {
    static constexpr u32 warps = Warpgroups * warpgroup_warps, tile_warps = warps;
    static constexpr u32 stage_bytes = (key_boxes + value_boxes) * box_bytes;
    static constexpr bool multicast = false, ping_pong = false;
  };
  static_assert(value_boxes == 1 || Keys == 64, "a SmemDescriptor's boxes have 64 rows");

  template <class Finish>
  RABBET_INLINE void operator()(Finish finish) const {
    const u32 warp = uniform(warp_index());
    if (warp == 0 && elect_sync()) prefetch_tensormap(q.map), prefetch_tensormap(k.map), prefetch_tensormap(v.map);
    Pipeline<Config> pipeline(stages);
    pipeline.init_barriers(warp);
    fence_mbarrier_init<false>();
    const u32 count = Counted ? uniform(*Params::count) : Params::capacity;  // a length is there before the wait
    const u32 first_tile = Spanned ? longest_first(blockIdx.x) : blockIdx.x;
    const u32 query_boxes = pipeline.buffers() + warp / warpgroup_warps * key_boxes * query_box_bytes;
    const u32 query_buffer = query_boxes + warp % warpgroup_warps * warp_rows * box_row_bytes;
    const Mbarrier query_full = pipeline.spare(warp, 0);
    const auto first_row = [&](const Coords<4>& at) { return (at[3] * Config::warps + warp) * warp_rows; };
    const auto load_query = [&](u32 tile) {
      if (tile >= u32(tiles.count) || !elect_sync()) return;
      const Coords<4> at = tiles.coords(tile);
      query_full.arrive_expect_tx(key_boxes * warp_rows * box_row_bytes);
      load_boxes<key_boxes>(q, query_buffer, query_box_bytes, query_full, at, first_row(at));
    };

    griddepcontrol_wait();
    load_query(first_tile);
    const Span span = Spanned ? span_of(tiles.coords(first_tile), count, warp) : Span{0, count, count};
    const u32 keys = span.keys;
    Producer producer{pipeline, keys, first_tile};
    // The pipeline is not quite filled, so that a refill seldom waits for a stage that another warpgroup is still on.
    const u32 slack = Warpgroups > 1 && stages > 2 ? 2 : 1;
    NO_UNROLL for (u32 i = slack; warp == 0 && i < stages; ++i) produce(producer);
    const auto refill = [&] {
      if (warp == 0) produce(producer);
    };
    for (u32 tile = first_tile, phase = 0; tile < u32(tiles.count); tile += gridDim.x, phase ^= 1) {
      Coords<4> at = tiles.coords(tile);
      const u32 first = first_row(at), row = first + lane_index() / 4;
      const bool warpgroup_has_rows = first - warp % warpgroup_warps * warp_rows < queries, has_rows = first < queries;
      at[3] = 0;
      __syncwarp();
      query_full.wait(phase);
      if (!holds_query) __syncthreads();
      const auto query = read_query(query_buffer, query_boxes);
      if (tile + gridDim.x < u32(tiles.count)) fence_proxy_async();  // or the next queries could overtake these loads
      __syncwarp();
      load_query(tile + gridDim.x);

      OnlineSoftmax<T, ZeroForNan> softmax;
      Accumulators<width> output{};
      NO_UNROLL for (u32 key = 0; key < keys; key += Keys, pipeline.advance()) {
        const auto lines = bias_lines(bias, bias.offset(at), row, queries, key);
        const bool is_plain = Spanned && key + Keys <= span.plain;
        __syncwarp();
        pipeline.consumer_wait();
        if (Counted && key + Keys > keys) clear_values(pipeline.stage(), keys - key);
        // Two calls, so that a whole tile knows its count and has no branches.
        if (Spanned && key >= span.shown)
          refill();
        else if (warpgroup_has_rows && key + Keys <= keys)
          attend(output, softmax, query, pipeline.stage(), lines, is_plain, key == 0, Keys, has_rows, refill);
        else if (warpgroup_has_rows)
          attend(output, softmax, query, pipeline.stage(), lines, false, key == 0, keys - key, has_rows, refill);
        pipeline.consumer_release(pipeline.empty());
      }
      if (has_rows)
        store_head<ValueSize>(&output[0], softmax, out.data + out.offset(at), out.stride(3), row, queries, finish);
    }
  }

 private:
  struct Producer {
    Pipeline<Config> pipeline;
    u32 keys, tile, key = 0;
  };

  struct SharedQuery {
    SmemDescriptor<false> first;
    RABBET_INLINE auto operator[](u32 kt) const { return first.after(kt / 4 * query_box_bytes).at_k(kt % 4); }
  };

  struct Span {
    u32 plain, shown;  ///< A warpgroup's first keys: those whose bias is 0, and those that it must visit.
    u32 keys;          ///< Those that the CTA loads.
  };

  /// Under a causal mask the last queries take longest, so in each section of heads they start first.
  RABBET_INLINE u32 longest_first(u32 cta) const {
    const u32 heads = Params::section_heads, blocks = tiles.sizes[3].value;
    const u32 section = cta / (heads * blocks), within = cta % (heads * blocks);
    return (section * heads + within % heads) * blocks + blocks - 1 - within / heads;
  }

  RABBET_INLINE Span span_of(Coords<4> at, u32 count, u32 warp) const {
    const u32 first = at[3] * Warpgroups, last = (queries - 1) / wgmma_m;
    Span span{};
    UNROLL for (u32 i = 0; i < Warpgroups; ++i) {
      at[3] = min(first + i, last);
      const int* pair = spans.data + spans.offset(at);
      const u32 hidden = min(Params::capacity - 1, u32(pair[spans.stride(4)]));
      const u32 shown = min(count, (Params::capacity - hidden + Keys - 1) / Keys * Keys);
      if (i == warp / warpgroup_warps) span.plain = min(count, u32(pair[0])), span.shown = shown;
      span.keys = max(span.keys, shown);
    }
    return {uniform(span.plain), uniform(span.shown), uniform(span.keys)};
  }

  /// Loads the next stage of keys and values, if there is one.
  RABBET_INLINE void produce(Producer& next) const {
    if (next.tile >= u32(tiles.count)) return;
    next.pipeline.producer_acquire();  // the whole warp: a loop in one lane would have ptxas serialize every wgmma
    if (elect_sync()) {
      const Coords<4> at = tiles.coords(next.tile);
      next.pipeline.full().arrive_expect_tx(Config::stage_bytes);
      load_boxes<key_boxes>(k, next.pipeline.stage(), box_bytes, next.pipeline.full(), at, next.key);
      load_boxes<value_boxes>(v, next.pipeline.stage() + key_boxes * box_bytes, box_bytes, next.pipeline.full(), at,
                              next.key);
    }
    next.pipeline.advance();
    if ((next.key += Keys) >= next.keys) next.key = 0, next.tile += gridDim.x;
  }

  /// TMA has loaded the tail, whose NaN would outlast a weight of 0. The whole CTA calls this.
  RABBET_INLINE static void clear_values(u32 stage, u32 count) {
    NO_UNROLL for (u32 first = count * box_row_bytes; first < box_bytes; first += 16 * Config::warps * warp_size) {
      const u32 at = min(first + 16 * threadIdx.x, box_bytes - 16);
      UNROLL for (u32 box = key_boxes; box < key_boxes + value_boxes; ++box) {
        *static_cast<uint4*>(__cvta_shared_to_generic(stage + box * box_bytes + at)) = {};
      }
    }
    fence_proxy_async();
    __syncthreads();
  }

  RABBET_INLINE static auto read_query(u32 own_rows, u32 boxes) {
    if constexpr (holds_query) {
      Array<Array<u32, 4>, k_tiles> query;
      UNROLL for (u32 kt = 0; kt < k_tiles; ++kt) query[kt] =
          ldmatrix_x4<false>(matrix_row(own_rows + kt / 4 * query_box_bytes, kt % 4));
      return query;
    } else {
      return SharedQuery{SmemDescriptor<false>::at(boxes)};
    }
  }

  /// `meanwhile` runs while the tensor cores work out the scores.
  template <class Query, class Callback>
  RABBET_INLINE void attend(Accumulators<width>& output, OnlineSoftmax<T, ZeroForNan>& softmax, const Query& query,
                            u32 stage, const Array<const Bias*, 2>& lines, bool is_plain, bool is_first, int count,
                            bool has_rows, Callback meanwhile) const {
    Accumulators<Keys> logits{};
    fence_operand(logits);
    wgmma_fence();
    UNROLL for (u32 kt = 0; kt < k_tiles; ++kt) {
      const auto box = SmemDescriptor<false>::at(stage).after(kt / 4 * box_bytes);
      Wgmma<T, Keys>::mma_async(logits, query[kt], box.at_k(kt % 4));
    }
    wgmma_commit_group();
    TileBias<Keys, Bias, BiasAccess, BiasIsAlike, BiasFills> addends{};
    constexpr bool has_room = sizeof addends <= 128;  // to hold all of it through the wait
    if (has_room && !is_plain) addends.load(lines, bias.stride(4), count);
    meanwhile();
    wgmma_wait_group<0>();
    fence_operand(logits);
    if (!has_room && !is_plain) addends.load(lines, bias.stride(4), count);

    Weights<Keys> weights{};
    if (has_rows) {
      auto scores = bits_as<Scores<Keys>>(logits);
      const auto rescale = [&](Array<f32, 2> decay) {
        UNROLL for (u32 i = 0; i < width / 2; ++i) output[i] *= decay[i % 4 / 2];
      };
      weights = softmax.weigh(scores, scale, addends, is_first, count, rescale, is_plain);
    }
    fence_operand(weights), fence_operand(output);
    wgmma_fence();
    UNROLL for (u32 part = 0; part < Keys / mma_k; ++part) Wgmma<T, width>::mma_async(
        output, weights[part], SmemDescriptor<true>::at(stage).after(key_boxes * box_bytes).at_k(part));
    wgmma_commit_group();
    wgmma_wait_group<0>();
    fence_operand(weights), fence_operand(output);
  }
};
