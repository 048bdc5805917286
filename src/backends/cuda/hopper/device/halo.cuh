// A convolution with stride 1 that loads each pixel once: a tile and its halo stay in shared memory for all the taps.
//
// The operands change places, so that few filters still make a wide wgmma: M is a block of 64 filters, and N a tile of
// 8 x `Rows` pixels. A tap is only another start in B's descriptor, since the swizzle follows the address. Two
// warpgroups share the weights, and each has a tile and a producer of its own, so that one's epilogue can hide under
// the other's mainloop. A tile's results take the place of its residual or its last halo, and leave when that is free.
// In an image of one line, such as a waveform, the tile's rows are `InLine`: they lie end to end.
#pragma once

#include "backends/cuda/hopper/device/epilogue.cuh"
#include "backends/cuda/hopper/device/groups.cuh"

/// `LastKSteps` is how much of the last K tile holds channels, in steps of 16.
template <class T, u32 Rows, bool InLine, u32 LastKSteps, Groups Grouping, class Epilogue>
class HaloConv {
 public:
  RABBET_INLINE HaloConv(const HaloParams& params, const Epilogue& epilogue) : p_(params), epilogue_(epilogue) {
    extern __shared__ __align__(box_alignment) char shared[];
    base_ = uniform(__cvta_generic_to_shared(shared));
  }

  template <class Op>
  RABBET_INLINE void operator()(Op op) const {
    const u32 warp = uniform(warp_index());
    if (threadIdx.x < first_weight_stage + p_.weight_stages) {
      full(threadIdx.x).init(1);
      empty(threadIdx.x).init(threadIdx.x < first_weight_stage ? warpgroup_warps : 2 * warpgroup_warps);
    }
    if (warp >= consumer_warps && elect_sync()) prefetch_tensormap(warp == consumer_warps ? p_.weights : p_.image);
    fence_mbarrier_init<false>();
    if (warp < consumer_warps) return consume(warp, op);
    if (!elect_sync()) return;
    warp == consumer_warps ? load_weights() : move_pixels(warp - consumer_warps - 1);
  }

 private:
  static constexpr u32 n = halo_tile_width * Rows, consumer_warps = 2 * warpgroup_warps, k_steps = box_columns / mma_k;
  static constexpr u32 first_weight_stage = 4;  ///< Each warpgroup has two for its pixels.
  static constexpr bool stores_by_tma = Epilogue::mode == StoreMode::tma;

  /// One past the last lies outside the tensors.
  struct Tile {
    u32 image, plane, y, x, filter;
  };

  /// Walks round some stages.
  struct Ring {
    u32 first, count, place = 0, phase = 0;

    RABBET_INLINE u32 stage() const { return first + place; }
    RABBET_INLINE void advance() {
      if (++place == count) place = 0, phase ^= 1;
    }
  };

  RABBET_INLINE Mbarrier full(u32 stage) const { return {base_ + 16 * stage}; }
  RABBET_INLINE Mbarrier empty(u32 stage) const { return {base_ + 16 * stage + 8}; }
  RABBET_INLINE u32 pixels(const Ring& ring) const { return base_ + barrier_bytes + ring.stage() * p_.stage_bytes; }
  RABBET_INLINE u32 weights(const Ring& ring) const {
    return base_ + barrier_bytes + first_weight_stage * p_.stage_bytes + ring.place * tap_bytes;
  }
  RABBET_INLINE static void release(Mbarrier stage) {
    if (lane_index() == 0) stage.arrive();
  }

  /// An item is a block of filters for two tiles.
  RABBET_INLINE Tile tile_at(u32 item, u32 side) const {
    if (p_.backward) item = p_.items - 1 - item;
    const u32 pair = p_.blocks.divide(item);
    const Coords<4> at = p_.tiles.coords(2 * pair + side);
    return {u32(at[0]), u32(at[1]), at[2] * Rows, u32(at[3]) * (InLine ? n : halo_tile_width),
            (item - pair * u32(p_.blocks.value)) * block_filters};
  }

  RABBET_INLINE void load_weights() const {
    if (!p_.weights_are_constant) griddepcontrol_wait();
    Ring ring{first_weight_stage, p_.weight_stages};
    const u32 plane_taps = p_.y.taps * p_.x.taps;
    NO_UNROLL for (u32 item = blockIdx.x; item < p_.items; item += gridDim.x) {
      const u32 filter = tile_at(item, 0).filter;
      NO_UNROLL for (u32 first = 0; first < p_.z.taps * plane_taps; first += plane_taps) {
        NO_UNROLL for (u32 channel = 0; channel < p_.channels; channel += box_columns) {
          NO_UNROLL for (u32 tap = first; tap < first + plane_taps; ++tap, ring.advance()) {
            empty(ring.stage()).wait(ring.phase ^ 1);
            full(ring.stage()).arrive_expect_tx(tap_bytes);
            cp_async_bulk_tensor(weights(ring), p_.weights, {tap, filter, channel}, full(ring.stage()));
          }
        }
      }
    }
  }

  RABBET_INLINE void move_pixels(u32 side) const {
    constexpr u32 none = ~0u;
    Ring ring{2 * side, 2};
    u32 older = none, newer = none;  // the items whose results go into the next stage and into the other
    const auto acquire = [&] {
      empty(ring.stage()).wait(ring.phase ^ 1);
      if (stores_by_tma && older != none) {
        const Tile done = tile_at(older, side);
        cp_async_bulk_tensor_store(epilogue_.result_map, {done.image, done.plane, done.y}, done.x, done.filter,
                                   pixels(ring));
        cp_async_bulk_commit();
        cp_async_bulk_wait_read<0>();
      }
      older = newer, newer = none;
    };
    const auto load = [&](const TensorMap& map, const Tile& at, u32 bytes) {
      acquire();
      full(ring.stage()).arrive_expect_tx(bytes);
      cp_async_bulk_tensor(pixels(ring), map, {at.image, at.plane, at.y}, at.x, at.filter, full(ring.stage()));
      ring.advance();
    };
    if (stores_by_tma) prefetch_tensormap(epilogue_.result_map);
    griddepcontrol_wait();
    NO_UNROLL for (u32 item = blockIdx.x; item < p_.items; item += gridDim.x) {
      const Tile tile = tile_at(item, side);
      const u32 first = Grouping != Groups::none ? first_channel(p_.groups, tile.filter) : 0;
      NO_UNROLL for (u32 dz = 0; dz < p_.z.taps; ++dz) {
        const u32 plane = tile.plane * p_.z.stride + dz * p_.z.dilation - p_.z.padding;
        NO_UNROLL for (u32 channel = first; channel < first + p_.channels; channel += box_columns)
            load(p_.image, {tile.image, plane, tile.y - p_.y.padding, tile.x - p_.x.padding, channel}, p_.halo_bytes);
      }
      if (Epilogue::has_residual) load(epilogue_.residual_map, tile, n * box_row_bytes);
      newer = item;
    }
    NO_UNROLL for (u32 i = 0; i < 2; ++i, ring.advance()) acquire();
  }

  template <class Op>
  RABBET_INLINE void consume(u32 warp, Op op) const {
    const u32 side = warp / warpgroup_warps;
    Ring halos{2 * side, 2}, taps{first_weight_stage, p_.weight_stages};
    NO_UNROLL for (u32 item = blockIdx.x; item < p_.items; item += gridDim.x, halos.advance()) {
      Tile tile = tile_at(item, side);
      tile.filter += warp % warpgroup_warps * warp_rows;
      const Array<f32, 2> bias{epilogue_.bias_at(filter_of(tile, 0)), epilogue_.bias_at(filter_of(tile, 2))};
      Accumulators<n> acc;
      UNROLL for (u32 i = 0; i < n / 2; ++i) acc[i] = bias[i / 2 % 2];
      if (item == blockIdx.x) griddepcontrol_wait();
      multiply(acc, halos, taps);
      if constexpr (Grouping == Groups::mixed) {
        redo_unless_finite(acc, [&](u32 i) -> f32 {
          const Im2colCoord at = pixel_of(tile, i);
          if (!exists(at) || filter_of(tile, i) >= epilogue_.n) return 0;
          return epilogue_.bias_at(filter_of(tile, i)) +
                 plain_sum<T>(p_.groups, p_.z, p_.y, p_.x, at, filter_of(tile, i));
        });
      }
      if (Epilogue::has_residual) {
        release(empty(halos.stage()));
        halos.advance();
        full(halos.stage()).wait(halos.phase);
      } else if (stores_by_tma) {
        bar_sync<warpgroup_warps>(1 + side);  // the other warps may still read the halo
      }
      if (tile.filter < epilogue_.n) finish(op, acc, tile, pixels(halos));
      fence_proxy_async();
      __syncwarp();
      release(empty(halos.stage()));
    }
  }

  template <u32 Steps>
  RABBET_INLINE static void multiply_tap(Accumulators<n>& acc, SmemDescriptor<false> a, SmemDescriptor<false> b) {
    wgmma_fence();
    UNROLL for (u32 k = 0; k < Steps; ++k) Wgmma<T, n>::mma_async(acc, a.at_k(k), b.at_k(k));
    wgmma_commit_group();
  }

  /// It keeps the last halo.
  RABBET_INLINE void multiply(Accumulators<n>& acc, Ring& halos, Ring& taps) const {
    const u32 line_bytes = p_.halo_width * box_row_bytes;
    const u32 next_tap = p_.x.dilation * box_row_bytes, next_line = p_.y.dilation * line_bytes - p_.x.taps * next_tap;
    const u32 plane_taps = p_.y.taps * p_.x.taps;
    u32 turns = p_.z.taps * ((p_.channels + box_columns - 1) / box_columns) * plane_taps;
    u32 channel = 0, tap = 0, dx = 0, offset = 0;
    Mbarrier last_weights{}, last_halo{};
    fence_operand(acc);
    __builtin_assume(turns > 0);
    NO_UNROLL for (;; taps.advance()) {
      if (tap == 0) full(halos.stage()).wait(halos.phase);
      full(taps.stage()).wait(taps.phase);
      const auto a = SmemDescriptor<false>::at(weights(taps));
      const SmemDescriptor<false> b{SmemDescriptor<false>::at(pixels(halos) + offset).start,
                                    (InLine ? halo_tile_width * box_row_bytes : line_bytes) / 16};
      // Each count has a whole group of its own, or ptxas would wait for every wgmma.
      if (LastKSteps < k_steps && channel + box_columns >= p_.channels)
        multiply_tap<LastKSteps>(acc, a, b);
      else
        multiply_tap<k_steps>(acc, a, b);
      wgmma_wait_group<1>();  // one group stays in flight, so the stages to release are the ones before
      if (last_weights.address != 0) release(last_weights);
      if (last_halo.address != 0) release(last_halo);
      last_weights = empty(taps.stage()), last_halo = {};
      if (--turns == 0) break;
      offset += next_tap;
      if (++dx == p_.x.taps) dx = 0, offset += next_line;
      if (++tap == plane_taps) {
        last_halo = empty(halos.stage());
        halos.advance();
        tap = offset = 0;
        channel = channel + box_columns < p_.channels ? channel + box_columns : 0;
      }
    }
    wgmma_wait_group<0>();
    fence_operand(acc);
    release(last_weights);
    taps.advance();
  }

  // The place of a lane's accumulator.
  RABBET_INLINE static u32 filter_of(const Tile& tile, u32 i) { return tile.filter + i / 2 % 2 * 8 + lane_index() / 4; }
  RABBET_INLINE static Im2colCoord pixel_of(const Tile& tile, u32 i) {
    const u32 x = tile.x + lane_index() % 4 * 2 + i % 2, row = i / 4;
    return {tile.image, int(tile.plane), InLine ? 0 : int(tile.y + row), int(InLine ? x + row * halo_tile_width : x)};
  }
  RABBET_INLINE bool exists(const Im2colCoord& at) const {
    return at.image < u32(p_.tiles.sizes[0].value) && at.y < p_.height && at.x < p_.width;
  }

  /// The matrices turn on their way to and from the buffer, whose rows are pixels.
  template <class Op>
  RABBET_INLINE void finish(Op op, const Accumulators<n>& acc, const Tile& tile, u32 buffer) const {
    const u32 lane = lane_index(), piece = tile.filter % block_filters / 8 + lane / 8 % 2;
    const u32 own_row = buffer + (lane / 16 * 8 + lane % 8) * box_row_bytes + (piece ^ lane % 8) * 16;
    const u32 first_line = (tile.image * u32(p_.tiles.sizes[1].value) + tile.plane) * p_.height;
    UNROLL for (u32 line = 0; line < Rows; line += 2) {
      const u32 address = own_row + line * halo_tile_width * box_row_bytes;
      Array<u32, 4> words{};
      if constexpr (Epilogue::has_residual) words = ldmatrix_x4<true>(address);
      UNROLL for (u32 word = 0; word < 4; ++word) {
        auto pair = bits_as<Array<T, 2>>(words[word]);
        UNROLL for (u32 half = 0; half < 2; ++half) {
          const u32 i = 4 * line + 2 * word + half;
          const Im2colCoord pixel = pixel_of(tile, i);
          const TileCoord at{0, (first_line + pixel.y) * p_.width + pixel.x, filter_of(tile, i)};
          const auto value = epilogue_.apply(op, Array<f32, 1>{acc[i]}, at, Array<T, 1>{pair[half]});
          if constexpr (stores_by_tma)
            pair[half] = bits_as<T>(value);
          else if (exists(pixel))
            epilogue_.store(at, value);
        }
        words[word] = bits_as<u32>(pair);
      }
      if constexpr (stores_by_tma) stmatrix_x4<true>(address, words);
    }
  }

  const HaloParams& p_;
  const Epilogue& epilogue_;
  u32 base_;
};

template <class T, u32 Rows, bool InLine, u32 LastKSteps, Groups Grouping, class Epilogue, class Op>
RABBET_INLINE void halo_conv(const HaloParams& params, const Epilogue& epilogue, Op op) {
  HaloConv<T, Rows, InLine, LastKSteps, Grouping, Epilogue>(params, epilogue)(op);
}
