// The stem on Hopper, for the usual case: a convolution of stride 2, and a 3 x 3 max pool of stride 2.
//
// A block walks down a strip of the image, one convolved row at a time, so it computes hardly anything twice. The
// filters are wgmma's A and stay in registers. B is a circular buffer of boxes in shared memory: for each
// column of the strip, a box holds the eight pixels under the filter in two rows of the image. While the tensor cores
// work, the block fills the next box, and fetches the one after. The accumulators are pooled in registers.
// In TF32 a box is twice as large: each of its two rows is one of TMA's.
#pragma once

#include "backends/cuda/codegen/device/wgmma.cuh"
#include "backends/cuda/stem/device/stem.cuh"

/// The compiler would branch around each of these.
RABBET_INLINE void st_shared_if(bool wanted, u32 address, const Array<u32, 4>& words) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(u32(wanted)),
               "r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

template <class Problem, int Columns>
struct Strips : StripsParams<Problem> {
  using Params = StripsParams<Problem>;
  using Params::stem, Params::rows, Params::rows_a_block;

  template <class Prologue, class Epilogue, class AfterPool>
  RABBET_INLINE void operator()(Prologue prologue, Epilogue epilogue, AfterPool after_pool) const {
    const Filters own = load_filters();
    griddepcontrol_wait();
    int row = blockIdx.x * rows_a_block;
    const int end = min(row + rows_a_block, int(rows.count));
    NO_UNROLL while (row < end) {
      const Coords<3> at = rows.coords(row);
      const int count = min(end - row, stem.y.result - at[2]);
      run_band({at[0], at[1] * (Columns / 2 - 1) + stem.x.pool_padding - 1, at[2], count}, own, prologue, epilogue,
               after_pool);
      row += count;
    }
  }

 private:
  static constexpr StemForm form = Problem::form;
  using T = typename Problem::Element;
  static constexpr bool is_tf32 = is_same<T, f32>;
  /// A K tile has four pixels of 16 bits, or two in TF32.
  static constexpr int row_k_tiles = is_tf32 ? (form.filter_width + 1) / 2 : (form.filter_width + 3) / 4;
  static constexpr int row_pairs = (is_tf32 ? 1 : 2) * row_k_tiles;
  static constexpr int window_boxes = (form.filter_height + 1) / 2;
  static constexpr int box_bytes = Columns * box_row_bytes * sizeof(T) / 2;
  static constexpr int boxes_bytes = (window_boxes + 1) * box_bytes;
  static constexpr int eights = Columns / 8;

  /// Two channels of a pixel, and those of every fourth pooled pixel in a row.
  using Cell = Word<2 * sizeof(T)>;
  using Pooled = Array<Cell, eights>;

  RABBET_INLINE static Cell minus_infinities() {
    return bits_as<Cell>(to_storage<T>(Array<f32, 2>{lowest<f32>(), lowest<f32>()}));
  }

  /// A part of a strip, in pooled pixels. The first column has the window of its left neighbour's last.
  struct Band {
    int image, left, top, height;
  };

  /// A thread's share. Rows i and i + 8 of a warp are its channels 2i and 2i + 1.
  struct Filters {
    Array<u32, 4> fragments[form.filter_height][row_k_tiles];
    Array<f32, 2> bias;
  };

  /// A thread's share of a box: two neighbours in each of two rows.
  struct Fetched {
    typename Problem::Raw pixels[2][2];
  };

  /// Where a thread's pixels lie in the image.
  struct Cursor {
    int image, y, x, end_y;

    RABBET_INLINE bool reads(int row, int column, int width) const {
      return is_within(y + row, x + column, end_y, width);
    }
    RABBET_INLINE Cursor after(int boxes) const { return {image, y + 2 * boxes, x, end_y}; }
  };

  RABBET_INLINE static u32 boxes() {
    extern __shared__ uint4 shared[];
    return (u32(__cvta_generic_to_shared(shared)) + box_alignment - 1) & -box_alignment;
  }
  RABBET_INLINE static u32 wrapped(u32 offset) { return offset < boxes_bytes ? offset : offset - boxes_bytes; }
  RABBET_INLINE static int in_quad() { return threadIdx.x % 4; }
  RABBET_INLINE static int channel() { return blockIdx.y * wgmma_m + threadIdx.x / 4 * 2; }
  /// Threads past the last channel repeat others' work, and store nothing.
  RABBET_INLINE int summed_channel() const { return min(channel(), stem.channels - 2); }

  RABBET_INLINE Filters load_filters() const {
    constexpr int taps = form.filter_height * form.filter_width;
    constexpr int pixel_words = sizeof(T), quad_pixels = 4 / pixel_words;
    const u32* words = static_cast<const u32*>(stem.filters) + pixel_words * summed_channel() * taps + in_quad();
    Filters own;
    UNROLL for (int row = 0; row < form.filter_height; ++row) {
      UNROLL for (int i = 0; i < 4 * row_k_tiles; ++i) {
        const int column = i / 2 * quad_pixels;
        own.fragments[row][i / 4][i % 4] = column + in_quad() / pixel_words < form.filter_width
                                               ? words[pixel_words * (i % 2 * taps + row * form.filter_width + column)]
                                               : 0;
      }
      UNROLL for (int k = 0; is_tf32 && k < row_k_tiles; ++k) own.fragments[row][k] =
          cvt_rna_tf32(own.fragments[row][k]);
    }
    own.bias = stem.template load_bias<2>(summed_channel());
    return own;
  }

  template <class Prologue, class Epilogue, class AfterPool>
  RABBET_INLINE void run_band(const Band& band, const Filters& own, Prologue prologue, Epilogue epilogue,
                              AfterPool after_pool) const {
    // A pooled pixel owns the last two columns of its window, and takes the first from its neighbour.
    const int first_x = 2 * band.left + 1 - stem.x.pool_padding, first_y = 2 * band.top - stem.y.pool_padding;
    const int top = 2 * first_y - stem.y.padding;
    const bool is_spare = threadIdx.x >= Columns + row_pairs - 1;
    const Cursor start{band.image, top, is_spare ? stem.x.image : 2 * (first_x + int(threadIdx.x)) - stem.x.padding,
                       clamped(top + 4 * band.height + form.filter_height, stem.y.image + 1)};

    Fetched first[window_boxes];
    UNROLL for (int box = 0; box < window_boxes; ++box) first[box] = fetch(start.after(box));
    UNROLL for (int box = 0; box < window_boxes; ++box) stage(first[box], start.after(box), box * box_bytes, prologue);
    fence_proxy_async();
    Fetched next = fetch(start.after(window_boxes));
    __syncthreads();

    Pooled largest{};
    u32 oldest = 0;
    NO_UNROLL for (int i = 0; i <= 2 * band.height; ++i) {
      Accumulators<Columns> acc;
      start_mma(acc, own, oldest);
      // The branches also keep ptxas from moving the loads ahead of the fence, which would wait for them.
      if (i < 2 * band.height) {
        stage(next, start.after(window_boxes + i), wrapped(oldest + window_boxes * box_bytes), prologue);
        fence_proxy_async();
      }
      if (i + 1 < 2 * band.height) next = fetch(start.after(window_boxes + i + 1));
      oldest = wrapped(oldest + box_bytes);
      wgmma_wait_group<0>();
      fence_operand(acc);
      __syncthreads();

      const Pooled row = pool_row(acc, band.image, first_y + i, first_x, epilogue);
      UNROLL for (int j = 0; j < eights; ++j) largest[j] = max_nan_x2<T>(largest[j], row[j]);
      if (i % 2 != 0) continue;
      if (i > 0) store(largest, band, band.top + i / 2 - 1, after_pool);
      largest = row;
    }
  }

  RABBET_INLINE Fetched fetch(const Cursor& at) const {
    Fetched fetched;
    UNROLL for (int i = 0; i < 4; ++i) {
      const auto* samples = stem.image.address({at.image, at.y + i / 2, at.x + i % 2, 0});
      if (at.reads(i / 2, i % 2, stem.x.image)) fetched.pixels[i / 2][i % 2].load(samples, stem.image.stride(3));
    }
    return fetched;
  }

  /// A thread's two pixels lie under the filter for its own column, and for those just left of it.
  template <class Prologue>
  RABBET_INLINE void stage(const Fetched& fetched, const Cursor& at, u32 box, Prologue prologue) const {
    UNROLL for (int row = 0; row < 2; ++row) {
      auto left = fetched.pixels[row][0].prepared(prologue, at.reads(row, 0, stem.x.image));
      auto right = fetched.pixels[row][1].prepared(prologue, at.reads(row, 1, stem.x.image));
      if constexpr (is_tf32) left = cvt_rna_tf32(left), right = cvt_rna_tf32(right);
      UNROLL for (int pair = 0; pair < row_pairs; ++pair) {
        // Past the filter's end, a zero weight alone would let a NaN through.
        const auto even = 2 * pair < form.filter_width ? left : decltype(left){};
        const auto odd = 2 * pair + 1 < form.filter_width ? right : decltype(left){};
        const u32 column = threadIdx.x - pair, first = boxes() + box + column * box_row_bytes;
        if constexpr (is_tf32) {
          st_shared_if(column < Columns, first + row * box_bytes / 2 + (2 * pair ^ column % 8) * 16, even);
          st_shared_if(column < Columns, first + row * box_bytes / 2 + ((2 * pair + 1) ^ column % 8) * 16, odd);
        } else {
          st_shared_if(column < Columns, first + ((4 * row + pair) ^ column % 8) * 16,
                       {even[0], even[1], odd[0], odd[1]});
        }
      }
    }
  }

  RABBET_INLINE static void start_mma(Accumulators<Columns>& acc, const Filters& own, u32 oldest) {
    UNROLL for (int i = 0; i < Columns / 2; ++i) acc[i] = own.bias[i / 2 % 2];
    fence_operand(acc);
    wgmma_fence();
    UNROLL for (int row = 0; row < form.filter_height; ++row) {
      const auto box = SmemDescriptor<false>::at(boxes() + wrapped(oldest + row / 2 * box_bytes));
      UNROLL for (int k = 0; k < row_k_tiles; ++k) {
        Wgmma<T, Columns>::mma_async(acc, own.fragments[row][k],
                                     box.after(row % 2 * (is_tf32 ? box_bytes : box_row_bytes) / 2).at_k(k));
      }
    }
    wgmma_commit_group();
  }

  /// Finishes a convolved row, which begins at `x`, and pools along it.
  template <class Epilogue>
  RABBET_INLINE Pooled pool_row(const Accumulators<Columns>& acc, int image, int y, int x, Epilogue epilogue) const {
    const int own_x = x + 2 * in_quad();
    Pooled cells[2];
    UNROLL for (int i = 0; i < 2 * eights; ++i) {
      const Array<f32, 2> channels{acc[i / 2 * 4 + i % 2], acc[i / 2 * 4 + i % 2 + 2]};
      const int row = stem.row_of(image, y, own_x + i / 2 * 8 + i % 2);
      cells[i % 2][i / 2] = bits_as<Cell>(epilogue(channels, row, summed_channel()));
    }
    const int end_x = is_below(y, stem.y.convolved) ? stem.x.convolved : x;
    if (x + Columns > end_x) {
      UNROLL for (int i = 0; i < 2 * eights; ++i) {
        if (i / 2 * 8 + i % 2 >= end_x - own_x) cells[i % 2][i / 2] = minus_infinities();
      }
    }
    Pooled pooled;
    UNROLL for (int j = 0; j < eights; ++j) {
      const Cell passed_on = in_quad() < 3 ? cells[1][j] : j > 0 ? cells[1][j - 1] : minus_infinities();
      const Cell neighbour = shuffled(passed_on, [](u32 word) { return __shfl_sync(~0u, word, threadIdx.x + 3, 4); });
      pooled[j] = max_nan_x2<T>(max_nan_x2<T>(cells[0][j], cells[1][j]), neighbour);
    }
    return pooled;
  }

  template <class AfterPool>
  RABBET_INLINE void store(const Pooled& pooled, const Band& band, int y, AfterPool after_pool) const {
    const int x = band.left + in_quad();
    const int count = channel() < stem.channels ? stem.x.result - x : 0;
    const bool first_is_whole = in_quad() > 0 || stem.x.in_convolved(x) == -1;
    auto* to = stem.result.address({band.image, y, x, channel()});
    UNROLL for (int j = 0; j < eights; ++j, to += 4 * stem.result.strides[2]) {
      const auto values = after_pool(bits_as<Array<T, 2>>(pooled[j]), summed_channel());
      if (4 * j < count && (j > 0 || first_is_whole)) stem.store(to, values);
    }
  }
};
