// What is multiplied, and the one thread that loads it. A convolution is a product too: the copy engine unfolds the
// image, one tap of the filter at a time, and fills the padding and every tail with zeros.
#pragma once

#include "backends/cuda/hopper/device/pipeline.cuh"

/// One product. Its depth is counted in steps of 64 channels, tap after tap.
struct Term {
  TensorMap left, right;
  i64 steps;
  Divisor tap_steps, filter_width;
  i64 is_image;
  i64 stride_y, stride_x, dilation_y, dilation_x, pad_top, pad_left;
  i64 left_is_stacked, right_is_stacked;  ///< 0 for one matrix that serves every plane.
};

/// The sum of `Terms` products, such as a block's last convolution and its shortcut.
template <int Terms>
struct Product {
  Term terms[Terms];
  Divisor column_tiles, row_tiles;  ///< Those of a pair count as one.
  Divisor width, height;            ///< Of a convolution's result.
  i64 tiles, steps, stages;
  i64 right_is_constant, backward;

  /// Columns vary fastest, so that blocks which read the same rows run together.
  template <class Tiles>
  RABBET_INLINE Corner corner(u32 tile) const {
    if (u32(backward)) tile = u32(tiles) - 1 - tile;
    const u32 line = column_tiles.divide(tile), plane = row_tiles.divide(line),
              row = line - plane * u32(row_tiles.value);
    return {plane, (Tiles::paired ? 2 * row + blockIdx.x % 2 : row) * Tiles::rows,
            (tile - line * u32(column_tiles.value)) * Tiles::columns};
  }
};

/// Loads the steps [begin, end) of one tile after another.
template <class Tiles, int Terms>
class Loader {
 public:
  /// Weights do not depend on the previous kernel: while that still runs, this fills the ring with those of the first
  /// tile, and pulls its share of the rest into the L2 cache.
  RABBET_INLINE Loader(const Product<Terms>& product, Pipeline<Tiles>& ring, Corner first, u32 begin, u32 end)
      : product_(product), ring_(ring), begin_(begin), end_(end) {
    if (u32(product.right_is_constant)) {
      primed_ = min(ring.stages(), end - begin);
      Pipeline<Tiles> ahead = ring;
      NO_UNROLL for (u32 step = begin; step < begin + primed_; ++step, ahead.advance()) {
        ahead.full().arrive_and_expect(Tiles::stage_bytes);
        with_cursor(step, [&](const Term& term, const Cursor& at) { load_right(ahead, term, at, first); });
      }
    }
    UNROLL for (const Term& term : product.terms) term.left.prefetch_descriptor();
    if (!u32(product.right_is_constant)) await_previous_kernel();
    if (!u32(product.right_is_constant) || Tiles::right_across) return;
    const u32 row_tile = first.row / Tiles::rows / (Tiles::paired ? 2 : 1);
    NO_UNROLL for (u32 step = begin + primed_ + row_tile; step < end; step += u32(product.row_tiles.value)) with_cursor(
        step, [&](const Term& term, const Cursor& at) { term.right.prefetch(right_corner(term, at, first)); });
  }

  RABBET_INLINE void load(Corner tile) {
    const u32 line = product_.width.divide(tile.row), image = product_.height.divide(line);
    const u32 y = line - image * u32(product_.height.value), x = tile.row - line * u32(product_.width.value);
    u32 first = 0;
    UNROLL for (const Term& term : product_.terms) {
      const u32 begin = max(begin_, first), end = min(end_, first + u32(term.steps));
      Cursor at(term, begin - first);
      FilterOrigin origin{image, int(y * u32(term.stride_y) - u32(term.pad_top)),
                          int(x * u32(term.stride_x) - u32(term.pad_left))};
      if (u32(term.is_image)) {
        load_steps(term, at, tile, int(end - begin),
                   [&] { term.left.load_tap(ring_.stage(), ring_.full(), origin, at.channel, at.down, at.across); });
      } else {
        const u32 plane = tile.plane * u32(term.left_is_stacked);
        load_steps(term, at, tile, int(end - begin),
                   [&] { term.left.load(ring_.stage(), ring_.full(), {plane, tile.row, at.channel}); });
      }
      first += u32(term.steps);
    }
  }

  /// The other block of a pair still signals this one's barriers, which must last until it has.
  RABBET_INLINE void finish() {
    NO_UNROLL for (u32 i = 0; Tiles::paired && i < ring_.stages(); ++i, ring_.advance()) ring_.await_empty();
  }

 private:
  /// A step of one term.
  struct Cursor {
    u32 tap, channel, down, across;

    RABBET_INLINE Cursor(const Term& term, u32 step) : tap(term.tap_steps.divide(step)) {
      const u32 filter_row = term.filter_width.divide(tap);
      channel = (step - tap * u32(term.tap_steps.value)) * box_columns;
      down = filter_row * u32(term.dilation_y);
      across = (tap - filter_row * u32(term.filter_width.value)) * u32(term.dilation_x);
    }

    RABBET_INLINE void advance(const Term& term) {
      channel += box_columns;
      if (channel == u32(term.tap_steps.value) * box_columns) channel = 0, ++tap, across += u32(term.dilation_x);
      if (across == u32(term.filter_width.value) * u32(term.dilation_x)) across = 0, down += u32(term.dilation_y);
    }
  };

  template <class Body>
  RABBET_INLINE void with_cursor(u32 step, Body body) const {
    UNROLL for (const Term& term : product_.terms) {
      if (Terms == 1 || step < u32(term.steps)) return body(term, Cursor(term, step));
      step -= u32(term.steps);
    }
  }

  /// At a small batch this thread's latency is the critical path, so each kind of load has tight loops of its own.
  template <class LoadLeft>
  RABBET_INLINE void load_steps(const Term& term, Cursor& at, Corner tile, int count, LoadLeft load_left) {
    NO_UNROLL for (; count > 0 && primed_ > 0; --count, --primed_, at.advance(term), ring_.advance()) {
      // Only inside the loop does the wait stay behind the arithmetic that leads up to it.
      asm volatile("{.reg .pred p; setp.eq.u32 p, %0, 0; @p griddepcontrol.wait; mov.u32 %0, 1;}"
                   : "+r"(has_waited_)::"memory");
      load_left();
    }
    NO_UNROLL for (; count > 0; --count, at.advance(term), ring_.advance()) {
      ring_.await_empty();
      ring_.full().arrive_and_expect(Tiles::stage_bytes);
      load_left();
      load_right(ring_, term, at, tile);
    }
  }

  /// A filter's taps are the planes of its map.
  RABBET_INLINE static Corner right_corner(const Term& term, const Cursor& at, Corner tile) {
    const u32 half = Tiles::paired ? blockIdx.x % 2 * Tiles::columns / 2 : 0;
    return {at.tap + tile.plane * u32(term.right_is_stacked), tile.column + half, at.channel};
  }

  RABBET_INLINE static void load_right(const Pipeline<Tiles>& ring, const Term& term, const Cursor& at, Corner tile) {
    const Corner from = right_corner(term, at, tile);
    const u32 to = ring.stage() + Tiles::left_bytes;
    if constexpr (Tiles::right_across) {
      UNROLL for (u32 column = 0; column < Tiles::columns; column += box_columns)
          term.right.load(to + column * box_row_bytes, ring.full(), {from.plane, from.column, from.row + column});
    } else if constexpr (Tiles::paired) {
      term.right.load_for_pair(to + (from.row - tile.column) * box_row_bytes, ring.full(), from);
    } else {
      term.right.load(to, ring.full(), from);
    }
  }

  const Product<Terms>& product_;
  Pipeline<Tiles>& ring_;
  u32 begin_, end_, primed_ = 0, has_waited_ = 0;
};
