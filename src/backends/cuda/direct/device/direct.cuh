// Convolution in true f32 over a few input channels, in either layout.
//
// A block copies a patch of the image, and all the taps of its filters, to shared memory at once. A thread then sums
// several filters over neighbouring pixels of one row, which share most of their inputs. The block takes its filters in
// passes, so that one pass's stores drain while the next computes.
#pragma once

#include "backends/cuda/codegen/device/planar_conv.cuh"

struct DirectTile {
  int pixels, filters;  ///< A thread's, in a pass. Both are multiples of 4.
  int filter_threads, column_threads, row_threads;
  int passes;
};

struct DirectLayout {
  bool channels_last;                  ///< Of the input and the weights.
  int filter_vector;                   ///< The filters that the epilogue takes at once.
  bool stores_filters, stores_pixels;  ///< As vectors: that many filters, or four pixels.
  bool constant_weights;
};

template <class Result, int Channels, Slide Y, Slide X, DirectTile Tile, DirectLayout Layout>
struct Direct {
  PlanarConvParams<f32, Result> params;

  static constexpr int quad = 4;
  static constexpr int vector_width = Layout.filter_vector;
  static constexpr int threads = Tile.filter_threads * Tile.column_threads * Tile.row_threads;
  static constexpr int gemm_k = Channels * Y.taps * X.taps;
  static constexpr int columns = Tile.column_threads * Tile.pixels;
  static constexpr int pass_filters = Tile.filter_threads * Tile.filters;
  static constexpr int block_filters = Tile.passes * pass_filters;

  // Shared memory holds the patch as [channel][row][column], and then the weights as [tap][filter].
  static constexpr int patch_rows = (Tile.row_threads - 1) * Y.stride + (Y.taps - 1) * Y.dilation + 1;
  static constexpr int patch_columns = (columns - 1) * X.stride + (X.taps - 1) * X.dilation + 1;
  static constexpr int patch_pitch = (patch_columns + quad - 1) / quad * quad;
  static constexpr int patch_size = Channels * patch_rows * patch_pitch;
  static constexpr int window = patch_pitch - (columns - Tile.pixels) * X.stride;
  static constexpr int weight_pitch = block_filters + quad;  // spreads a filter's taps over the banks

  /// For each pixel, the thread's filters.
  using Accumulators = Array<Array<Array<f32, vector_width>, Tile.filters / vector_width>, Tile.pixels>;

  template <class Bias, class Epilogue>
  RABBET_INLINE void operator()(Bias bias, Epilogue epilogue) const {
    extern __shared__ __align__(16) char shared[];
    const f32* const patch = reinterpret_cast<const f32*>(shared);
    const u32 patch_address = __cvta_generic_to_shared(shared);
    const Coords<4> block = params.blocks.coords(params.backward ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    const Index image = block[0], first_row = block[1] * Tile.row_threads, first_column = block[2] * columns;

    if (!Layout.constant_weights) griddepcontrol_wait();
    fetch_weights(block[3] * block_filters, patch_address + patch_size * sizeof(f32));
    if (Layout.constant_weights) griddepcontrol_wait();
    fetch_patch(image, first_row, first_column, patch_address);
    cp_async_commit();

    // Neighbouring threads store to neighbouring addresses.
    constexpr int places = Tile.column_threads * Tile.row_threads;
    const int place = Layout.channels_last ? threadIdx.x / Tile.filter_threads : threadIdx.x % places;
    const int own_filter = (Layout.channels_last ? threadIdx.x % Tile.filter_threads : threadIdx.x / places) * quad;
    const int own_row = place / Tile.column_threads, own_column = place % Tile.column_threads * Tile.pixels;
    const f32* inputs = patch + own_row * Y.stride * patch_pitch + own_column * X.stride;

    NO_UNROLL for (int pass = 0; pass < Tile.passes; ++pass) {
      const Index filter = block[3] * block_filters + pass * pass_filters + own_filter;
      Accumulators acc{};
      Array<Array<f32, vector_width>, Tile.filters / vector_width> shifts;
      UNROLL for (int group = 0; group < Tile.filters / vector_width; ++group) shifts[group] =
          bias(existing(filter, group));
      if (pass == 0) cp_async_wait<0>(), __syncthreads();
      add_taps(acc, inputs, patch + patch_size + pass * pass_filters + own_filter);
      // The bias comes last, or each term would be rounded at its size.
      UNROLL for (int i = 0; i < Tile.pixels * Tile.filters; ++i) {
        const int group = i % Tile.filters / vector_width;
        acc[i / Tile.filters][group][i % vector_width] += shifts[group][i % vector_width];
      }
      write(acc, epilogue, image, first_row + own_row, first_column + own_column, filter);
    }
  }

  /// From a thread's first filter to its i-th. The threads' quads are interleaved.
  RABBET_INLINE static constexpr int filter_offset(int i) { return i / quad * quad * Tile.filter_threads + i % quad; }

  /// The first filter of a vector, or another in place of one that is beyond the last.
  RABBET_INLINE Index existing(Index filter, int group) const {
    return lesser(filter + filter_offset(group * vector_width), Index(params.filters) - vector_width);
  }

  RABBET_INLINE void fetch_weights(Index first_filter, u32 to) const {
    const f32* from = params.weights + first_filter * gemm_k + threadIdx.x;
    const Index left = (Index(params.filters) - first_filter) * gemm_k;
#pragma unroll 16
    for (int round = 0; round < block_filters * gemm_k; round += threads) {
      const u32 i = round + threadIdx.x;
      cp_async<4>(to + (i % gemm_k * weight_pitch + i / gemm_k) * 4, from + round, Index(i) < left,
                  i < block_filters * gemm_k);
    }
  }

  RABBET_INLINE void fetch_patch(Index image, Index first_row, Index first_column, u32 to) const {
    constexpr int area = patch_rows * patch_columns;
#pragma unroll 8
    for (int round = 0; round < Channels * area; round += threads) {
      const u32 i = round + threadIdx.x;
      const u32 channel = Layout.channels_last ? i % Channels : i / area;
      const u32 place = Layout.channels_last ? i / Channels : i % area;
      const u32 row = place / patch_columns, column = place % patch_columns;
      const Index y = first_row * Y.stride - Index(params.rows_before) + Index(row);
      const Index x = first_column * X.stride - Index(params.columns_before) + Index(column);
      cp_async<4>(to + ((channel * patch_rows + row) * patch_pitch + column) * 4,
                  params.input.address({image, y, x, Index(channel)}),
                  is_below(y, Index(params.height)) && is_below(x, Index(params.width)), i < Channels * area);
    }
  }

  RABBET_INLINE static void add_taps(Accumulators& acc, const f32* inputs, const f32* weights) {
    // A loop's body stays within the instruction cache.
    constexpr int longest_body = 1000, row_work = X.taps * Tile.pixels * Tile.filters;
    constexpr int rows_at_once = Y.taps * row_work <= longest_body ? Y.taps : 1;
    constexpr int channels_at_once = Channels * Y.taps * row_work <= longest_body ? Channels : 1;
#pragma unroll channels_at_once
    for (int channel = 0; channel < Channels; ++channel) {
#pragma unroll rows_at_once
      for (int y = 0; y < Y.taps; ++y) {
        const auto row = load_vector<window>(inputs + (channel * patch_rows + y * Y.dilation) * patch_pitch);
        UNROLL for (int x = 0; x < X.taps; ++x) {
          const int tap =
              Layout.channels_last ? (y * X.taps + x) * Channels + channel : (channel * Y.taps + y) * X.taps + x;
          UNROLL for (int first = 0; first < Tile.filters; first += quad) {
            const auto factors = load_vector<quad>(weights + tap * weight_pitch + filter_offset(first));
            UNROLL for (int i = 0; i < Tile.pixels; ++i) {
              UNROLL for (int filter = first; filter < first + quad; ++filter) {
                f32& sum = acc[i][filter / vector_width][filter % vector_width];
                sum = fmaf(row[i * X.stride + x * X.dilation], factors[filter - first], sum);
              }
            }
          }
        }
      }
    }
  }

  template <class Epilogue>
  RABBET_INLINE void write(const Accumulators& acc, Epilogue epilogue, Index image, Index row, Index column,
                           Index filter) const {
    // With no store in between, the epilogue loads only once what all pixels share.
    Array<Result, vector_width> results[Tile.filters / vector_width][Tile.pixels];
    UNROLL for (int group = 0; group < Tile.filters / vector_width; ++group) {
      UNROLL for (int i = 0; i < Tile.pixels; ++i) {
        results[group][i] =
            epilogue(acc[i][group], epilogue_row(params, image, row, column + i), existing(filter, group));
      }
    }

    const auto& result = params.result;
    Result* const first = result.address({image, row, column, filter});
    UNROLL for (int group = 0; group < Tile.filters / vector_width; ++group) {
      const int offset = filter_offset(group * vector_width);
      const bool exists = row < Index(params.result_height) && filter + offset < Index(params.filters);
      const Index columns_left = exists ? Index(params.result_width) - column : 0;
      UNROLL for (int i = 0; i < Tile.pixels; i += Layout.stores_pixels ? quad : 1) {
        if (i >= columns_left) continue;
        if constexpr (Layout.stores_pixels) {
          UNROLL for (int e = 0; e < vector_width; ++e) {
            Array<Result, quad> pixels;
            UNROLL for (int j = 0; j < quad; ++j) pixels[j] = results[group][i + j][e];
            store_vector(first + (offset + e) * result.stride(3) + i, pixels);
          }
        } else if constexpr (Layout.stores_filters) {
          store_vector(first + i * result.stride(2) + offset, results[group][i]);
        } else {
          store_elements<Access::strided>(first + i * result.stride(2) + offset * result.stride(3), result.stride(3),
                                          vector_width, results[group][i]);
        }
      }
    }
  }
};
