// The stem for any window, from sm_80 on.
//
// A block walks over tiles of the result. It stages a tile's patch of the image in shared memory, with four 16-bit
// channels a pixel, while the next patch is on its way into registers. The filters stay in registers throughout, as the
// A of mma.sync. One K tile covers four taps of eight pixels, and a lane's share of it is one pixel.
#pragma once

#include "backends/cuda/codegen/device/mma_sync.cuh"
#include "backends/cuda/stem/device/stem.cuh"

struct Point {
  int y, x;
};

RABBET_INLINE Point point_at(int position, const FastDivmod& width) {
  const int y = width.divide(position);
  return {y, position - y * int(width.value)};
}

/// A warp multiplies `WarpPixels` at once. A patch has at most `Fetches` pixels a thread.
template <class Problem, int WarpChannels, int WarpPixels, int ChannelWarps, int PixelWarps, int Fetches>
struct Tiles : TilesParams<Problem> {
  using Params = TilesParams<Problem>;
  using Params::stem, Params::tiles, Params::height, Params::width, Params::patch_pitch, Params::patch_bytes;

  template <class Prologue, class Epilogue, class AfterPool>
  RABBET_INLINE void operator()(Prologue prologue, Epilogue epilogue, AfterPool after_pool) const {
    const Filters own = load_filters();
    griddepcontrol_wait();
    Fetched next = fetch(tile_at(blockIdx.x));
    for (int index = blockIdx.x; index < int(tiles.count);) {
      const Tile tile = tile_at(index);
      stage(next, prologue);
      __syncthreads();
      index += gridDim.x;
      if (index < int(tiles.count)) next = fetch(tile_at(index));
      convolve(tile, own, epilogue);
      __syncthreads();
      if constexpr (pools) pool(tile, after_pool);
    }
  }

 private:
  static constexpr StemForm form = Problem::form;
  static constexpr bool pools = form.pool_height > 0;
  static constexpr int threads = ChannelWarps * PixelWarps * warp_size;
  static constexpr int taps = form.filter_height * form.filter_width;
  static constexpr int k_tiles = (taps + 3) / 4;
  static constexpr int vector_width = WarpChannels / 8;  ///< The neighbouring channels that a thread sums.
  static constexpr int groups = WarpPixels / 8;
  static constexpr int block_channels = ChannelWarps * WarpChannels;
  static constexpr int convolved_pitch = block_channels + 8;  // staggers the banks

  using T = typename Problem::Element;

  struct Tile {
    int image;
    Point corner;  ///< In the result.
  };

  /// A thread's share. Rows i and i + 8 of fragment m are channels 2m and 2m + 1 of the i-th run of `vector_width`.
  struct Filters {
    Array<u32, 4> fragments[k_tiles][vector_width / 2];
    int tap_offsets[k_tiles];  ///< In the patch, in bytes.
    Array<f32, vector_width> bias;
  };

  struct Fetched {
    typename Problem::Raw pixels[Fetches];
    u32 inside;  ///< A bit for each that is no padding.
  };

  RABBET_INLINE static char* patch() {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<char*>(shared);
  }
  RABBET_INLINE T* convolved() const { return reinterpret_cast<T*>(patch() + patch_bytes); }

  RABBET_INLINE static int quad() { return lane_index() / 4; }
  RABBET_INLINE static int in_quad() { return threadIdx.x % 4; }
  RABBET_INLINE static int first_channel() { return blockIdx.y * block_channels; }
  RABBET_INLINE static int channel_in_block() {
    return warp_index() % ChannelWarps * WarpChannels + quad() * vector_width;
  }
  RABBET_INLINE static bool has_tap(int k) { return 4 * k + 3 < taps || 4 * k + in_quad() < taps; }
  /// Threads past the last channel repeat others' work, and store nothing.
  RABBET_INLINE int summed_channel() const {
    return min(first_channel() + channel_in_block(), stem.channels - vector_width);
  }

  RABBET_INLINE Tile tile_at(int index) const {
    const Coords<3> at = tiles.coords(index);
    return {at[0], {at[1] * int(height.result.value), at[2] * int(width.result.value)}};
  }

  RABBET_INLINE Filters load_filters() const {
    Filters own;
    const uint2* first = static_cast<const uint2*>(stem.filters) + summed_channel() * taps;
    UNROLL for (int k = 0; k < k_tiles; ++k) {
      const int tap = has_tap(k) ? 4 * k + in_quad() : 0;
      own.tap_offsets[k] =
          (tap / form.filter_width * stem.y.dilation * patch_pitch + tap % form.filter_width * stem.x.dilation) *
          sizeof(Pixel);
      UNROLL for (int i = 0; i < vector_width; ++i) {
        const uint2 weights = has_tap(k) ? first[i * taps + 4 * k + in_quad()] : uint2{};
        own.fragments[k][i / 2][i % 2] = weights.x;
        own.fragments[k][i / 2][i % 2 + 2] = weights.y;
      }
    }
    own.bias = stem.template load_bias<vector_width>(summed_channel());
    return own;
  }

  RABBET_INLINE Fetched fetch(const Tile& tile) const {
    Fetched fetched{};
    const Point corner{stem.y.in_image(tile.corner.y), stem.x.in_image(tile.corner.x)};
    const int end = clamped(corner.y + int(height.patch.value), stem.y.image + 1);
    UNROLL for (int i = 0; i < Fetches; ++i) {
      const Point within = point_at(i * threads + threadIdx.x, width.patch);
      const Point at{corner.y + within.y, corner.x + within.x};
      const bool inside = is_within(at.y, at.x, end, stem.x.image);
      if (inside) fetched.pixels[i].load(stem.image.address({tile.image, at.y, at.x, 0}), stem.image.stride(3));
      fetched.inside |= u32(inside) << i;
    }
    return fetched;
  }

  template <class Prologue>
  RABBET_INLINE void stage(const Fetched& fetched, Prologue prologue) const {
    UNROLL for (int i = 0; i < Fetches; ++i) {
      const Point at = point_at(i * threads + threadIdx.x, width.patch);
      const Pixel pixel = fetched.pixels[i].prepared(prologue, fetched.inside >> i & 1);
      // Spare threads share the first row past the patch.
      store_vector(reinterpret_cast<u32*>(patch()) + 2 * (min(at.y, int(height.patch.value)) * patch_pitch + at.x),
                   pixel);
    }
  }

  template <class Epilogue>
  RABBET_INLINE void convolve(const Tile& tile, const Filters& own, Epilogue epilogue) const {
    const int count = int(height.convolved.value) * int(width.convolved.value);
    const int start = warp_index() / ChannelWarps * WarpPixels;
    NO_UNROLL for (int first = start; first < count; first += PixelWarps * WarpPixels) {
      const char* windows[groups];
      Fragment acc[groups][vector_width / 2];
      UNROLL for (int group = 0; group < groups; ++group) {
        const Point at = point_at(min(first + 8 * group + quad(), count - 1), width.convolved);
        windows[group] = patch() + (at.y * stem.y.stride * patch_pitch + at.x * stem.x.stride) * int(sizeof(Pixel));
        UNROLL for (int i = 0; i < 2 * vector_width; ++i) acc[group][i / 4][i % 4] = own.bias[i / 2];
      }
      UNROLL for (int k = 0; k < k_tiles; ++k) {
        UNROLL for (int group = 0; group < groups; ++group) {
          // A zero weight alone would let a NaN through.
          const u32* tap = reinterpret_cast<const u32*>(windows[group] + own.tap_offsets[k]);
          const Pixel pixel = has_tap(k) ? load_vector<2>(tap) : Pixel{};
          UNROLL for (int m = 0; m < vector_width / 2; ++m) {
            mma_m16n8k16<T>(acc[group][m], own.fragments[k][m], pixel[0], pixel[1]);
          }
        }
      }
      UNROLL for (int i = 0; i < 2 * groups; ++i) {
        Array<f32, vector_width> pixel_acc;
        UNROLL for (int c = 0; c < vector_width; ++c) pixel_acc[c] = acc[i / 2][c / 2][c % 2 * 2 + i % 2];
        deliver(tile, first + i / 2 * 8 + 2 * in_quad() + i % 2, pixel_acc, epilogue);
      }
    }
  }

  template <class Epilogue>
  RABBET_INLINE void deliver(const Tile& tile, int position, const Array<f32, vector_width>& acc,
                             Epilogue epilogue) const {
    const Point within = point_at(position, width.convolved);
    const Point at{stem.y.in_convolved(tile.corner.y) + within.y, stem.x.in_convolved(tile.corner.x) + within.x};
    const auto values = epilogue(acc, stem.row_of(tile.image, at.y, at.x), summed_channel());
    const int channel = first_channel() + channel_in_block();
    if constexpr (pools) {
      store_vector(convolved() + position * convolved_pitch + channel_in_block(), values);
    } else if (within.y < int(height.result.value) && at.y < stem.y.result && at.x < stem.x.result &&
               channel < stem.channels) {
      stem.store(stem.result.address({tile.image, at.y, at.x, channel}), values);
    }
  }

  template <class AfterPool>
  RABBET_INLINE void pool(const Tile& tile, AfterPool after_pool) const {
    constexpr int vectors = block_channels / 8;
    const int offset = threadIdx.x % vectors * 8, channel = first_channel() + offset;
    const Point corner{stem.y.in_convolved(tile.corner.y), stem.x.in_convolved(tile.corner.x)};
    const int count = channel < stem.channels ? int(height.result.value) * int(width.result.value) : 0;
    NO_UNROLL for (int position = threadIdx.x / vectors; position < count; position += threads / vectors) {
      const Point within = point_at(position, width.result);
      const Point at{tile.corner.y + within.y, tile.corner.x + within.x};
      if (at.y >= stem.y.result || at.x >= stem.x.result) continue;
      Array<u32, 4> largest;
      UNROLL for (int i = 0; i < form.pool_height * form.pool_width; ++i) {
        // A cell of the padding repeats the nearest real one, which is in the window too.
        const int row =
            clamped(corner.y + within.y * stem.y.pool_stride + i / form.pool_width, stem.y.convolved) - corner.y;
        const int column =
            clamped(corner.x + within.x * stem.x.pool_stride + i % form.pool_width, stem.x.convolved) - corner.x;
        const T* cell = convolved() + (row * int(width.convolved.value) + column) * convolved_pitch + offset;
        const Array<u32, 4> pairs = load_vector<4>(reinterpret_cast<const u32*>(cell));
        UNROLL for (int j = 0; j < 4; ++j) largest[j] = i == 0 ? pairs[j] : max_nan_x2<T>(largest[j], pairs[j]);
      }
      stem.store(stem.result.address({tile.image, at.y, at.x, channel}),
                 after_pool(bits_as<Array<T, 8>>(largest), channel));
    }
  }
};
