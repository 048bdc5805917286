// softmax(q k^T * scale + bias) v in one pass, with q, k and v read where they lie. The scores never leave the
// registers.
//
// A block takes one job after another: 64 queries of one head for each of its groups of warps. The keys and values pass
// through a ring, `Keys` at a time, and it runs ahead into the next job. The exponentials are the limit, so every
// register goes to warps that compute them: the first of those does the loading too.
#pragma once

#include "backends/cuda/codegen/device/softmax.cuh"
#include "backends/cuda/hopper/device/pipeline.cuh"

/// Three leading axes, and then rows and columns.
struct Heads {
  TensorMap map;
  i64 varies[3];  ///< 0 along an axis that it is broadcast over.

  template <u32 Boxes>
  RABBET_INLINE void load(u32 to, u32 box_bytes, Barrier landed, const Coords<4>& head, u32 row) const {
    const Pack<u32, 3> at{head[0] * u32(varies[0]), head[1] * u32(varies[1]), head[2] * u32(varies[2])};
    UNROLL for (u32 box = 0; box < Boxes; ++box) map.load(to + box * box_bytes, landed, at, row, box * box_columns);
  }
};

/// `Bias` is void if there is none.
template <class T, u32 Groups, int Keys, u32 KeySize, u32 ValueSize, bool ZeroForNan, class Bias, Access BiasAccess,
          bool BiasIsAlike, bool BiasFills>
struct Attention {
  Heads q, k, v;
  Box<4> jobs;
  Operand<T, 5> out;
  Operand<const Bias, 5> bias;
  i64 queries, keys, stages;
  Immediate<f32> scale;

  static constexpr u32 key_boxes = (KeySize + box_columns - 1) / box_columns;
  static constexpr u32 value_boxes = (ValueSize + box_columns - 1) / box_columns;
  static constexpr u32 key_steps = (KeySize + mma_depth - 1) / mma_depth, width = value_boxes * box_columns;
  static constexpr u32 box_bytes = Keys * box_row_bytes, query_box_bytes = warp_rows * box_row_bytes;
  struct Shape {
    static constexpr u32 warps = Groups * group_warps, team_warps = warps, teams = 1;
    static constexpr u32 stage_bytes = (key_boxes + value_boxes) * box_bytes;
    static constexpr bool paired = false;
  };
  static_assert(value_boxes == 1 || Keys == 64, "a SharedOperand's boxes have 64 rows");
  using Query = Pack<Pack<u32, 4>, key_steps>;

  RABBET_INLINE void operator()() const {
    const u32 warp = uniform(warp_index());
    if (warp == 0 && elect()) q.map.prefetch_descriptor(), k.map.prefetch_descriptor(), v.map.prefetch_descriptor();
    Pipeline<Shape> ring(stages);
    ring.init_barriers(warp);
    publish_barriers<false>();
    Feeder feeder{ring, blockIdx.x};
    const u32 query_buffer = ring.buffers() + warp * key_boxes * query_box_bytes;
    const Barrier query_landed = ring.spare(warp, 0);
    const auto first_row = [&](const Coords<4>& at) { return (at[3] * Shape::warps + warp) * warp_rows; };
    const auto request_query = [&](u32 job) {
      if (job >= u32(jobs.count) || !elect()) return;
      const Coords<4> at = jobs.coords(job);
      query_landed.arrive_and_expect(key_boxes * query_box_bytes);
      q.load<key_boxes>(query_buffer, query_box_bytes, query_landed, at, first_row(at));
    };

    await_previous_kernel();
    request_query(blockIdx.x);
    // The ring is not quite filled, so that a refill seldom waits for a tile that another group is still on.
    const u32 slack = Groups > 1 && u32(stages) > 2 ? 2 : 1;
    NO_UNROLL for (u32 i = slack; warp == 0 && i < u32(stages); ++i) feed(feeder);
    const auto refill = [&] {
      if (warp == 0) feed(feeder);
    };
    for (u32 job = blockIdx.x, parity = 0; job < u32(jobs.count); job += gridDim.x, parity ^= 1) {
      Coords<4> at = jobs.coords(job);
      const u32 first = first_row(at), row = first + lane_index() / 4;
      const bool group_has_rows = first - warp % group_warps * warp_rows < u32(queries),
                 has_rows = first < u32(queries);
      at[3] = 0;
      __syncwarp();
      query_landed.wait(parity);
      const Query query = read_query(query_buffer);
      __syncwarp();
      request_query(job + gridDim.x);

      RunningSoftmax<ZeroForNan> softmax;
      Sums<width> output{};
      NO_UNROLL for (u32 key = 0; key < u32(keys); key += Keys, ring.advance()) {
        const auto lines = bias_lines(bias, bias.offset(at), row, queries, key);
        __syncwarp();
        ring.await_full();
        // Two calls, so that a whole tile knows its count and has no branches.
        if (group_has_rows && key + Keys <= u32(keys))
          attend(output, softmax, query, ring.stage(), lines, Keys, has_rows, refill);
        else if (group_has_rows)
          attend(output, softmax, query, ring.stage(), lines, u32(keys) - key, has_rows, refill);
        ring.release(ring.empty());
      }
      if (has_rows) store(output, softmax, out.data + out.offset(at), row);
    }
  }

 private:
  struct Feeder {
    Pipeline<Shape> ring;
    u32 job, key = 0;
  };

  /// Loads the next tile of keys and values, if there is one.
  RABBET_INLINE void feed(Feeder& next) const {
    if (next.job >= u32(jobs.count)) return;
    next.ring.await_empty();  // the whole warp: a loop in one lane would have ptxas serialize every wgmma
    if (elect()) {
      const Coords<4> at = jobs.coords(next.job);
      next.ring.full().arrive_and_expect(Shape::stage_bytes);
      k.load<key_boxes>(next.ring.stage(), box_bytes, next.ring.full(), at, next.key);
      v.load<value_boxes>(next.ring.stage() + key_boxes * box_bytes, box_bytes, next.ring.full(), at, next.key);
    }
    next.ring.advance();
    if ((next.key += Keys) >= u32(keys)) next.key = 0, next.job += gridDim.x;
  }

  RABBET_INLINE static Query read_query(u32 buffer) {
    Query query;
    UNROLL for (u32 step = 0; step < key_steps; ++step) query[step] =
        load_matrices<false>(matrix_row(buffer + step / 4 * query_box_bytes, step % 4));
    return query;
  }

  /// `meanwhile` runs while the tensor cores work out the scores.
  template <class Callback>
  RABBET_INLINE void attend(Sums<width>& output, RunningSoftmax<ZeroForNan>& softmax, const Query& query, u32 stage,
                            const Pack<const Bias*, 2>& lines, int count, bool has_rows, Callback meanwhile) const {
    Sums<Keys> products{};
    pin(products);
    open_mma_group();
    UNROLL for (u32 step = 0; step < key_steps; ++step) {
      const auto box = SharedOperand<false>::at(stage).after(step / 4 * box_bytes);
      Wgmma<T, Keys>::add(products, query[step], box.step(step % 4));
    }
    close_mma_group();
    TileBias<Keys, Bias, BiasAccess, BiasIsAlike, BiasFills> addends;
    constexpr bool has_room = sizeof addends <= 128;  // to hold all of it through the wait
    if (has_room) addends.load(lines, bias.stride(4), count);
    meanwhile();
    await_mma_groups<0>();
    pin(products);
    if (!has_room) addends.load(lines, bias.stride(4), count);

    Pack<Pack<u32, 4>, Keys / mma_depth> weights{};
    if (has_rows) {
      auto scores = bits_as<Scores<Keys>>(products);
      const Pack<f32, 2> decay = softmax.update(scores, scale.value, addends, count);
      UNROLL for (u32 i = 0; i < width / 2; ++i) output[i] *= decay[i % 4 / 2];
      UNROLL for (u32 part = 0; part < Keys / mma_depth; ++part) weights[part] = as_left_operand<T>(scores, part);
    }
    pin(weights), pin(output);
    open_mma_group();
    UNROLL for (u32 part = 0; part < Keys / mma_depth; ++part) Wgmma<T, width>::add(
        output, weights[part], SharedOperand<true>::at(stage).after(key_boxes * box_bytes).step(part));
    close_mma_group();
    await_mma_groups<0>();
    pin(weights), pin(output);
  }

  RABBET_INLINE void store(const Sums<width>& output, const RunningSoftmax<ZeroForNan>& softmax, T* head,
                           u32 row) const {
    UNROLL for (u32 half = 0; half < 2; ++half, row += 8) {
      const auto norm = softmax.norm(half);
      UNROLL for (u32 first = 0; first < ValueSize; first += 16) {
        const f32* sums = &output[first / 2 + 2 * half];
        const u32 left = narrow_pair<T>(norm(sums[0]), norm(sums[1])),
                  right = narrow_pair<T>(norm(sums[4]), norm(sums[5]));
        const Pack<u32, 2> four = made_adjacent(left, right);
        const u32 column = first + adjacent_column();
        if (row < u32(queries) && (ValueSize % 16 == 0 || column < ValueSize))
          store_vector(reinterpret_cast<u32*>(head + row * out.stride(3) + column), four);
      }
    }
  }
};
