// A weight's gradient: a GEMM whose K is all the pixels of a batch, or all its rows. Both operands are MN-major, so TMA
// loads them as they lie, and the image by im2col. There are few tiles, so split-K fills the device. Its partial sums
// go to the workspace, and a second launch adds them in a fixed order.
#pragma once

#include "backends/cuda/hopper/device/pipeline.cuh"

/// A tile is `Warpgroups` x 64 filters by `N` channels, which may span taps.
template <class T, u32 Warpgroups, int N, bool HasDepth>
struct WeightGradient : WeightGradientParams<T> {
  using Params = WeightGradientParams<T>;
  using Params::boxes, Params::channels, Params::filters, Params::splits, Params::tap_boxes;
  static constexpr u32 tile_boxes = N / box_columns;
  struct Config {
    static constexpr u32 warps = Warpgroups * warpgroup_warps, tile_warps = warps;
    static constexpr u32 stage_bytes = (Warpgroups + tile_boxes) * pixel_box_bytes;
    static constexpr bool multicast = false, ping_pong = false;
  };

  RABBET_INLINE void operator()(f32* partials) const {
    const u32 warp = uniform(warp_index());
    Pipeline<Config> pipeline(Params::stages);
    pipeline.init_barriers(warp);
    fence_mbarrier_init<false>();
    const Coords<3> tile = Params::tiles.coords(blockIdx.x);
    const u32 begin = u64(Params::k_tiles) * tile[0] / splits, end = u64(Params::k_tiles) * (tile[0] + 1) / splits;
    const u32 first_filter = tile[1] * Warpgroups * wgmma_m, first_box = tile[2] * tile_boxes;
    if (warp == Config::warps) {
      if (elect_sync()) produce(pipeline, first_filter, first_box, begin, end);
      return;
    }

    Accumulators<N> acc{};
    griddepcontrol_wait();
    fence_operand(acc);
    Mbarrier previous{};
    __builtin_assume(begin < end);
    NO_UNROLL for (u32 k_tile = begin; k_tile < end; ++k_tile, pipeline.advance()) {
      const auto stage = SmemDescriptor<true>::at(pipeline.stage());
      const auto a = stage.after(warp / warpgroup_warps * pixel_box_bytes),
                 b = stage.after(Warpgroups * pixel_box_bytes);
      pipeline.consumer_wait();
      wgmma_fence();
      UNROLL for (u32 k = 0; k < box_columns / mma_k; ++k) Wgmma<T, N>::mma_async(acc, a.at_k(k), b.at_k(k));
      wgmma_commit_group();
      wgmma_wait_group<1>();
      if (k_tile > begin) pipeline.consumer_release(previous);
      previous = pipeline.empty();
    }
    wgmma_wait_group<0>();
    UNROLL for (u32 i = 0; i < N / 2; ++i) fence_operand(acc[i]);
    store(acc, partials, tile[0], first_filter + warp * warp_rows + lane_index() / 4, first_box);
  }

 private:
  struct Box {
    u32 tap, channel;
  };

  /// One past the end repeats the last.
  RABBET_INLINE Box box_at(u32 box) const {
    const u32 tap = tap_boxes.divide(min(box, boxes - 1));
    return {tap, (min(box, boxes - 1) - tap * u32(tap_boxes.value)) * box_columns};
  }

  RABBET_INLINE void produce(Pipeline<Config>& pipeline, u32 first_filter, u32 first_box, u32 begin, u32 end) const {
    const Params& p = *this;
    prefetch_tensormap(p.gradient), prefetch_tensormap(p.image);
    Array<u32, tile_boxes> channel, dz, dy, dx;
    UNROLL for (u32 i = 0; i < tile_boxes; ++i) {
      const Box box = box_at(first_box + i);
      const u32 line = p.filter_width.divide(box.tap), plane = p.filter_height.divide(line);
      channel[i] = box.channel;
      dz[i] = plane * p.z.dilation, dy[i] = (line - plane * p.y.taps) * p.y.dilation;
      dx[i] = (box.tap - line * p.x.taps) * p.x.dilation;
    }
    griddepcontrol_wait();
    NO_UNROLL for (u32 pixel = begin * box_columns; pixel < end * box_columns;
                   pixel += box_columns, pipeline.advance()) {
      const u32 line = p.width.divide(pixel), plane = p.height.divide(line), image = p.depth.divide(plane);
      const auto corner = [](const FilterAxis& axis, u32 place) { return int(place * axis.stride - axis.padding); };
      const Im2colCoord origin{image, corner(p.z, plane - image * u32(p.depth.value)),
                               corner(p.y, line - plane * u32(p.height.value)),
                               corner(p.x, pixel - line * u32(p.width.value))};
      const Mbarrier full = pipeline.full();
      pipeline.producer_acquire();
      full.arrive_expect_tx(Config::stage_bytes);
      UNROLL for (u32 i = 0; i < Warpgroups; ++i) cp_async_bulk_tensor(
          pipeline.stage() + i * pixel_box_bytes, p.gradient, {0, pixel, first_filter + i * wgmma_m}, full);
      UNROLL for (u32 i = 0; i < tile_boxes; ++i) {
        const u32 to = pipeline.stage() + (Warpgroups + i) * pixel_box_bytes;
        if (!p.is_im2col)
          cp_async_bulk_tensor(to, p.image, {0, pixel, channel[i]}, full);
        else if constexpr (HasDepth)
          cp_async_bulk_tensor_im2col(to, p.image, origin, channel[i], dz[i], dy[i], dx[i], full);
        else
          cp_async_bulk_tensor_im2col(to, p.image, origin, channel[i], dy[i], dx[i], full);
      }
    }
  }

  RABBET_INLINE void store(const Accumulators<N>& acc, f32* partials, u32 split, u32 first_row, u32 first_box) const {
    const Index pitch = Params::out.stride(0);
    const auto store_to = [&](auto* first, auto result) {
      UNROLL for (u32 unit = 0; unit < N / 8; ++unit) {
        const Box box = box_at(first_box + unit / 8);
        const u32 at = unit / 2 * 8 + unit % 2 * 2;
        const auto four = made_adjacent(Array<f32, 4>{acc[at], acc[at + 1], acc[at + 4], acc[at + 5]});
        const u32 row = first_row + unit % 2 * 8, channel = box.channel + unit % 8 / 2 * 16 + adjacent_column();
        if (first_box + unit / 8 < boxes && row < filters && channel < channels)
          store_vector(first + row * pitch + box.tap * channels + channel, to_storage<decltype(result)>(four));
      }
    };
    splits == 1 ? store_to(Params::out.data, T()) : store_to(partials + split * filters * pitch, f32());
  }
};

/// `Lanes` neighbouring threads share the splits of each four sums.
template <int Lanes, class T>
RABBET_INLINE void add_splits(const f32* partials, T* out, Index count, Index splits) {
  const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x, place = min(thread / Lanes * 4, count - 4);
  Array<f32, 4> total{};
  _Pragma("unroll 8") for (Index split = thread % Lanes; split < splits; split += Lanes) {
    const auto partial = load_vector<4>(partials + split * count + place);
    UNROLL for (int i = 0; i < 4; ++i) total[i] += partial[i];
  }
  UNROLL for (int i = 0; i < 4; ++i) total[i] = warp_sum<Lanes>(total[i]);
  if (thread % Lanes == 0 && thread / Lanes * 4 < count) store_vector(out + place, to_storage<T>(total));
}
