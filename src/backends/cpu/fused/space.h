// The index space of a kernel, cut into tiles.
#pragma once

#include <array>
#include <vector>

#include "backends/cpu/loops/loops.h"

namespace rabbet::detail::cpu {

/// The elements in an ordinary tile: a few such buffers fit in the first-level cache.
constexpr int64_t tile_elements = 1024;

/// A rectangle of the space: where it starts in each loop, and how far it extends along two of them.
struct Tile {
  std::array<int64_t, max_rank + 2> index{};
  int64_t rows = 1;
  int64_t columns = 1;

  int64_t size() const { return rows * columns; }
  Steps dense() const { return {columns, 1}; }
};

/// Names a linear function of the index: an operand's offset, or a coordinate.
using Track = size_t;

/// The values of a track over a tile.
struct Patch {
  int64_t start = 0;
  Steps steps;

  int64_t at(int64_t row, int64_t column = 0) const { return start + row * steps.row + column * steps.column; }
  bool is_dense(const Tile& tile) const {
    return (tile.columns == 1 || steps.column == 1) && (tile.rows == 1 || steps.row == tile.columns);
  }
};

/// Neighbouring loops of a space, outermost first.
struct Loops {
  size_t first = 0;
  size_t last = 0;
};

/// It is set up in three stages: add the tracks, nest the axes into loops, and cut two loops into tiles.
class Space {
 public:
  explicit Space(Shape shape) : shape_(std::move(shape)) {}

  /// Of a tensor that broadcasts to the space.
  Track add(const Shape& shape, const Strides& strides);
  /// The index along one of such a tensor's axes.
  Track add_coordinate(const Shape& shape, size_t axis);

  /// Appends at least one loop, which walk `axes` in that order, merged where every track allows.
  Loops nest(const Axes& axes);
  /// The loop along which a track that jumps along `loop` is dense, or `loop` itself.
  size_t crossing_loop(size_t loop) const;
  /// Tiles get about `elements` elements, in rows of at most `max_columns`: fewer, if that makes them even.
  void cut(size_t row_loop, size_t column_loop, int64_t elements, int64_t max_columns);
  void cut_exactly(size_t row_loop, size_t column_loop, int64_t elements, int64_t columns);

  const Shape& shape() const { return shape_; }
  int64_t size(size_t loop) const { return sizes_[loop]; }
  Loops loops() const { return {0, sizes_.size() - 1}; }
  /// The first tile, which no other is larger than.
  Tile first_tile() const { return {.rows = extents_[row_loop_], .columns = extents_[column_loop_]}; }
  int64_t tile_count(Loops loops) const;
  /// Moves along these loops to one of their tiles, counted in row-major order.
  void seek(Tile& tile, Loops loops, int64_t count) const;
  /// Moves along these loops to one of their elements, and leaves the tile's extent alone.
  void seek_element(Tile& tile, Loops loops, int64_t position) const;
  /// The inverse of `seek_element`.
  int64_t position(const Tile& tile, Loops loops) const;

  Patch patch(Track track, const Tile& tile) const {
    const Strides& strides = loop_strides_[track];
    Patch patch{0, {strides[row_loop_], strides[column_loop_]}};
    for (size_t loop = 0; loop < strides.size(); ++loop) patch.start += tile.index[loop] * strides[loop];
    return patch;
  }
  /// Whether every tile sees the same rows of it.
  bool is_invariant(Track track) const;
  /// Whether it moves with the columns alone.
  bool follows_columns(Track track) const;

 private:
  Shape shape_;
  std::vector<Strides> axis_strides_;
  std::vector<Strides> loop_strides_;
  Shape sizes_;
  Shape extents_;  ///< Of a tile along each loop.
  size_t row_loop_ = 0;
  size_t column_loop_ = 0;
};

}  // namespace rabbet::detail::cpu
