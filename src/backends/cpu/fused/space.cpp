#include "backends/cpu/fused/space.h"

#include <algorithm>

namespace rabbet::detail::cpu {

Track Space::add(const Shape& shape, const Strides& strides) {
  axis_strides_.push_back(broadcast_strides(shape, strides, shape_.size()));
  loop_strides_.emplace_back();
  return axis_strides_.size() - 1;
}

Track Space::add_coordinate(const Shape& shape, size_t axis) {
  Strides strides(shape.size(), 0);
  strides[axis] = 1;
  return add(shape, strides);
}

Loops Space::nest(const Axes& axes) {
  const LoopNest nest = coalesce(shape_, axes, axis_strides_);
  sizes_.insert(sizes_.end(), nest.sizes.begin(), nest.sizes.end());
  for (Track track = 0; track < loop_strides_.size(); ++track)
    loop_strides_[track].insert(loop_strides_[track].end(), nest.strides[track].begin(), nest.strides[track].end());
  return {sizes_.size() - nest.sizes.size(), sizes_.size() - 1};
}

size_t Space::crossing_loop(size_t loop) const {
  for (const Strides& strides : loop_strides_) {
    const auto dense = std::ranges::find(strides, 1);
    if (std::abs(strides[loop]) > 1 && dense != strides.end()) return dense - strides.begin();
  }
  return loop;
}

void Space::cut(size_t row_loop, size_t column_loop, int64_t elements, int64_t max_columns) {
  const int64_t columns = sizes_[column_loop];
  cut_exactly(row_loop, column_loop, elements, round_up(ceil_div(columns, ceil_div(columns, max_columns)), 16));
}

void Space::cut_exactly(size_t row_loop, size_t column_loop, int64_t elements, int64_t columns) {
  row_loop_ = row_loop;
  column_loop_ = column_loop;
  extents_.assign(sizes_.size(), 1);
  extents_[column_loop] = std::min(columns, sizes_[column_loop]);
  extents_[row_loop] = std::clamp<int64_t>(elements / extents_[column_loop], 1, sizes_[row_loop]);
}

int64_t Space::tile_count(Loops loops) const {
  int64_t count = 1;
  for (size_t loop = loops.first; loop <= loops.last; ++loop) count *= ceil_div(sizes_[loop], extents_[loop]);
  return count;
}

void Space::seek(Tile& tile, Loops loops, int64_t count) const {
  for (size_t loop = loops.last; loop > loops.first; --loop) {
    const int64_t tiles = ceil_div(sizes_[loop], extents_[loop]);
    tile.index[loop] = count % tiles * extents_[loop];
    count /= tiles;
  }
  tile.index[loops.first] = count * extents_[loops.first];
  tile.rows = std::min(extents_[row_loop_], sizes_[row_loop_] - tile.index[row_loop_]);
  tile.columns = std::min(extents_[column_loop_], sizes_[column_loop_] - tile.index[column_loop_]);
}

void Space::seek_element(Tile& tile, Loops loops, int64_t position) const {
  for (size_t loop = loops.last; loop > loops.first; position /= sizes_[loop--])
    tile.index[loop] = position % sizes_[loop];
  tile.index[loops.first] = position;
}

int64_t Space::position(const Tile& tile, Loops loops) const {
  int64_t position = 0;
  for (size_t loop = loops.first; loop <= loops.last; ++loop) position = position * sizes_[loop] + tile.index[loop];
  return position;
}

bool Space::is_invariant(Track track) const {
  return follows_columns(track) &&
         (loop_strides_[track][column_loop_] == 0 || extents_[column_loop_] == sizes_[column_loop_]);
}

bool Space::follows_columns(Track track) const {
  for (size_t loop = 0; loop < sizes_.size(); ++loop) {
    if (loop_strides_[track][loop] != 0 && loop != column_loop_) return false;
  }
  return true;
}

}  // namespace rabbet::detail::cpu
