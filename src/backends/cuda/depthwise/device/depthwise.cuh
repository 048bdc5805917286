// Depthwise convolution, channels last.
//
// A block walks down a strip of the image, whose rows stream through a cp.async pipeline. A thread keeps its
// channels' filters in registers, with the accumulators of every result row that the filter overlaps. So it reads and
// converts each input once, and uses it for a whole column of taps.
//
// A dilated convolution is several plain ones over interleaved pixels. Each block takes one of those.
//
// A block that has all the channels can normalize over them. It then gathers its strip in shared memory first.
#pragma once

#include "backends/cuda/codegen/device/planar_conv.cuh"
#include "backends/cuda/depthwise/device/pixel_reduce.cuh"

struct DepthwiseTile {
  int vector_width;  ///< A thread's channels.
  int columns;       ///< A thread's result columns.
  int channels;      ///< A block's.
  int threads_x;     ///< A block's threads across the image.
  int stages;
  int copy_width;     ///< The channels in one copy.
  int pixel_threads;  ///< Of a PixelReducer, or 0 where nothing is normalized.
};

template <class T, class Result, Slide Y, Slide X, DepthwiseTile Tile, bool ConstantWeights>
struct Depthwise {
  PlanarConvParams<T, Result> params;

  static constexpr int vector_width = Tile.vector_width;
  static constexpr int threads = Tile.channels / vector_width * Tile.threads_x;
  static constexpr int taps = Y.taps * X.taps;
  /// A step takes in as many rows as the stride, and finishes one. These many are under way.
  static constexpr int open_rows = (Y.taps + Y.stride - 1) / Y.stride;
  static constexpr int rows_a_step = Y.stride < Y.taps ? Y.stride : Y.taps;
  static constexpr int window = (Tile.columns - 1) * X.stride + X.taps;
  static constexpr int strip_columns = Tile.threads_x * Tile.columns;
  static constexpr int row_pixels = (strip_columns - 1) * X.stride + X.taps;
  static constexpr int row_size = row_pixels * Tile.channels;
  static constexpr int stage_size = rows_a_step * row_size;
  static constexpr int stages_size = Tile.stages * stage_size;
  static constexpr int copy_bytes = Tile.copy_width * sizeof(T);

  using Vector = Array<f32, vector_width>;
  using Filters = Array<f32, vector_width * taps>;
  using Accumulators = Array<Vector, Tile.columns>;

  /// A block's share of the result, and the steps that make it. Step `open_rows - 1` finishes its first row.
  struct Strip {
    Index image, row, column, channel;
    Index input_row;
    int steps;
    /// Steps outside this range would read nothing but padding.
    int first_step, end_step;
    int rows;
  };

  /// Copies a strip's rows into the pipeline, in order. A thread has the same places in every row.
  struct Producer {
    static constexpr int vectors_a_pixel = Tile.channels / Tile.copy_width;
    static constexpr int pixels_a_round = threads / vectors_a_pixel;
    static constexpr int rounds = (row_pixels + pixels_a_round - 1) / pixels_a_round;

    i64 from, row_bytes, round_bytes;
    u32 to;
    bool is_inside[rounds];
    bool has_last_round;
    Index row, end_row;
    int steps_left;

    RABBET_INLINE Producer(const PlanarConvParams<T, Result>& params, const Strip& strip, u32 stages) {
      const int pixel = threadIdx.x / vectors_a_pixel;
      const Index column = strip.column * X.stride - Index(params.columns_before) + pixel * X.dilation;
      const Index channel = strip.channel + threadIdx.x % vectors_a_pixel * Tile.copy_width;
      const Index width = channel < Index(params.filters) ? Index(params.width) : 0;
      UNROLL for (int i = 0; i < rounds; ++i) is_inside[i] = is_below(column + i * pixels_a_round * X.dilation, width);
      has_last_round = pixel < row_pixels - (rounds - 1) * pixels_a_round;
      row = strip.input_row + strip.first_step * Y.stride * Y.dilation;
      end_row = strip.input_row + ((strip.rows - 1) * Y.stride + Y.taps) * Y.dilation;
      end_row = greater(lesser(end_row, Index(params.height)), Index(0));
      steps_left = strip.end_step - strip.first_step;
      from = (i64(params.input.offset(Coords<3>{strip.image, row, column})) + channel) * i64(sizeof(T));
      row_bytes = params.input.strides[1] * (Y.dilation * sizeof(T));
      round_bytes = params.input.strides[2] * (pixels_a_round * X.dilation * sizeof(T));
      to = materialized(stages + threadIdx.x * copy_bytes);
      materialize(from), materialize(row_bytes), materialize(round_bytes), materialize(end_row),
          materialize(steps_left);
    }

    RABBET_INLINE void fetch(const T* input, u32 stage) {
      if (steps_left-- > 0) {
        UNROLL for (int phase = 0; phase < rows_a_step; ++phase) {
          const bool has_row = is_below(row + phase * Y.dilation, end_row);
          const T* source = bytes_after(input, from + phase * row_bytes);
          UNROLL for (int i = 0; i < rounds; ++i, source = bytes_after(source, round_bytes)) {
            cp_async<copy_bytes>(
                to + (stage * stage_size + phase * row_size + i * threads * Tile.copy_width) * sizeof(T), source,
                has_row && is_inside[i], i + 1 < rounds || has_last_round);
          }
        }
      }
      cp_async_commit();
      row += Y.stride * Y.dilation;
      from += Y.stride * row_bytes;
    }
  };

  template <class Bias, class Epilogue, class Normalize = int>
  RABBET_INLINE void operator()(Bias bias, Epilogue epilogue, Normalize normalize = {}) const {
    extern __shared__ __align__(16) char shared[];
    const u32 stages = __cvta_generic_to_shared(shared);
    const Strip strip = own_strip();

    const int own_channel = threadIdx.x % (Tile.channels / vector_width) * vector_width;
    const int own_column = threadIdx.x / (Tile.channels / vector_width) * Tile.columns;
    const bool has_channel = strip.channel + own_channel < Index(params.filters);
    const Index channel = has_channel ? strip.channel + own_channel : 0;
    const Index column = strip.column + own_column * X.dilation;
    Index columns_left = has_channel ? Index(params.result_width) - column : 0;
    const u32 own_window = materialized(stages + (own_column * X.stride * Tile.channels + own_channel) * sizeof(T));
    Index row = strip.row;
    i64 to = params.result.offset(Coords<4>{strip.image, row, column, channel}) * i64(sizeof(Result));
    i64 column_bytes = params.result.strides[2] * (X.dilation * sizeof(Result));
    materialize(columns_left), materialize(to), materialize(column_bytes);
    T* const gathered = reinterpret_cast<T*>(shared) + stages_size + Tile.channels * taps;
    T* own_pixels = gathered + own_column * Tile.channels + own_channel;
    // In f32 each term would be rounded at the bias's size, so there it comes last.
    constexpr bool starts_at_bias = !is_same<T, f32>;
    const Vector shift = bias(channel), start = starts_at_bias ? shift : Vector{};
    const auto write_row = [&](Accumulators acc) {
      decltype(epilogue(acc[0], 0, 0)) results[Tile.columns];
      UNROLL for (int i = 0; i < Tile.columns; ++i) {
        UNROLL for (int e = 0; !starts_at_bias && e < vector_width; ++e) acc[i][e] += shift[e];
        results[i] = epilogue(acc[i], epilogue_row(params, strip.image, row, column + i * X.dilation), channel);
      }
      if constexpr (Tile.pixel_threads > 0) {
        UNROLL for (int i = 0; i < Tile.columns; ++i) store_vector(own_pixels + i * Tile.channels, results[i]);
        own_pixels += strip_columns * Tile.channels;
      } else {
        Result* place = bytes_after(params.result.data, to);
        UNROLL for (int i = 0; i < Tile.columns; ++i, place = bytes_after(place, column_bytes)) {
          if (i * X.dilation < columns_left) store_vector(place, results[i]);
        }
        to += params.result.strides[1] * (Y.dilation * sizeof(Result));
      }
      row += Y.dilation;
    };

    Producer producer(params, strip, stages);
    if (!ConstantWeights) griddepcontrol_wait();
    fetch_filters(strip.channel, stages + stages_size * sizeof(T));
    if (ConstantWeights) griddepcontrol_wait();
    UNROLL for (int stage = 0; stage < Tile.stages - 1; ++stage) producer.fetch(params.input.data, stage);
    cp_async_wait<Tile.stages - 1>();
    __syncthreads();
    const Filters filters = read_filters(reinterpret_cast<const T*>(shared) + stages_size + own_channel * taps);

    // acc[age] is the result row that began `age` steps ago.
    Accumulators acc[open_rows];
    UNROLL for (int age = 0; age < open_rows; ++age) acc[age] = repeated(start);
    // A bit for each age, which is set if that row lies within the strip.
    u32 wanted = (1u << strip.first_step) - (1u << greater(strip.first_step - strip.rows, 0));
    u32 stage = 0, free_stage = Tile.stages - 1;
    NO_UNROLL for (int step = strip.first_step; step < strip.end_step; ++step) {
      cp_async_wait<Tile.stages - 2>();
      __syncthreads();
      producer.fetch(params.input.data, free_stage);
      wanted = 2 * wanted + (step < strip.rows);
      const auto* from =
          static_cast<const T*>(__cvta_shared_to_generic(own_window + stage * u32(stage_size * sizeof(T))));
      UNROLL for (int phase = 0; phase < rows_a_step; ++phase) {
        add_row(acc, from + phase * row_size, filters, start, phase, wanted);
      }
      if (step >= open_rows - 1) write_row(acc[open_rows - 1]);
      free_stage = stage;
      stage = (stage + 1) % Tile.stages;
    }
    NO_UNROLL for (int step = strip.end_step; step < strip.steps; ++step) {
      UNROLL for (int age = open_rows - 1; age > 0; --age) acc[age] = acc[age - 1];
      acc[0] = repeated(start);
      if (step >= open_rows - 1) write_row(acc[open_rows - 1]);
    }
    if constexpr (Tile.pixel_threads > 0) normalize(reducer_for(strip, gathered));
  }

  RABBET_INLINE auto reducer_for(const Strip& strip, const T* gathered) const {
    const auto place = [&](u32 pixel) {
      const Index row = strip.row + pixel / strip_columns * Y.dilation;
      const Index column = strip.column + pixel % strip_columns * X.dilation;
      return column < Index(params.result_width) ? params.result.address({strip.image, row, column, 0}) : nullptr;
    };
    return PixelReducer<T, Tile.channels, Tile.copy_width, Tile.pixel_threads, threads, decltype(place)>{
        gathered, strip.rows * strip_columns, place};
  }

  RABBET_INLINE Strip own_strip() const {
    const Coords<4> block = params.blocks.coords(params.backward ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    Strip strip{block[0], start_of<Y.dilation>(block[1], Index(params.block_rows)),
                start_of<X.dilation>(block[2], strip_columns), block[3] * Tile.channels};
    strip.input_row = strip.row * Y.stride - Index(params.rows_before);
    strip.rows =
        lesser(Index(params.block_rows), (Index(params.result_height) - strip.row + Y.dilation - 1) / Y.dilation);
    strip.steps = strip.rows + open_rows - 1;
    constexpr int pace = Y.stride * Y.dilation;
    const Index above = greater(-strip.input_row, Index(0)) / pace;
    const Index within = greater(Index(params.height) - strip.input_row + pace - 1, Index(0)) / pace;
    strip.first_step = lesser(above, Index(open_rows - 1));
    strip.end_step = lesser(within, Index(strip.steps));
    return strip;
  }

  RABBET_INLINE static Accumulators repeated(const Vector& value) {
    Accumulators acc;
    UNROLL for (int i = 0; i < Tile.columns; ++i) acc[i] = value;
    return acc;
  }

  /// Neighbouring tiles take the interleaved parts of one stretch.
  template <int Dilation>
  RABBET_INLINE static Index start_of(Index tile, Index extent) {
    return tile / Dilation * Dilation * extent + tile % Dilation;
  }

  /// A channel's taps lie together, so threads that loaded their own would each touch other cache lines.
  RABBET_INLINE void fetch_filters(Index first_channel, u32 to) const {
    const T* from = params.weights + first_channel * taps;
    const Index left = (Index(params.filters) - first_channel) * taps;
    UNROLL for (int round = 0; round < Tile.channels * taps; round += threads * Tile.copy_width) {
      const int i = round + threadIdx.x * Tile.copy_width;
      cp_async<copy_bytes>(to + i * sizeof(T), from + i, i < left, i < Tile.channels * taps);
    }
    cp_async_commit();
  }

  RABBET_INLINE static Filters read_filters(const T* from) {
    Filters filters;
    UNROLL for (int i = 0; i < vector_width * taps; i += vector_width) {
      const Vector values = to_compute(load_vector<vector_width>(from + i));
      UNROLL for (int e = 0; e < vector_width; ++e) filters[i + e] = values[e];
    }
    return filters;
  }

  /// A step's first row also ages the accumulators, for nothing: its first multiply-add reads one register and writes
  /// another. Result rows outside the strip are skipped.
  RABBET_INLINE static void add_row(Accumulators (&acc)[open_rows], const T* from, const Filters& filters,
                                    const Vector& start, int phase, u32 wanted) {
    Vector inputs[window];
    UNROLL for (int i = 0; i < window; ++i) inputs[i] = to_compute(load_vector<vector_width>(from + i * Tile.channels));
    UNROLL for (int age = open_rows - 1; age >= 0; --age) {
      const int y = age * Y.stride + phase;
      if (y >= Y.taps || (wanted >> age & 1) == 0) continue;
      UNROLL for (int x = 0; x < X.taps; ++x) {
        UNROLL for (int e = 0; e < vector_width; ++e) {
          UNROLL for (int i = 0; i < Tile.columns; ++i) {
            const Vector& so_far = phase > 0 || x > 0 ? acc[age][i] : age > 0 ? acc[age - 1][i] : start;
            acc[age][i][e] = fmaf(inputs[i * X.stride + x][e], filters[e * taps + y * X.taps + x], so_far[e]);
          }
        }
      }
    }
  }
};
