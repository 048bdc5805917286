#include "backends/cpu/fused/fetch.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/text.h"
#include "graph/shape_rules.h"

namespace rabbet::detail::cpu {
namespace {

Instruction make_iota(const Node& node, Space& space) {
  const auto run = [track = space.add_coordinate(node.shape, 0)](const Frame& frame, const Tile& tile, void* to) {
    const Patch patch = frame.patch(track, tile);
    auto* next = static_cast<int64_t*>(to);
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (int64_t column = 0; column < tile.columns; ++column) *next++ = patch.at(row, column);
    }
    return to;
  };
  return {run, {}, DType::i64};
}

class GatherFetch {
 public:
  GatherFetch(const Group& group, const Node& node, Space& space)
      : data_input_(group.input_index(node.operands[0])),
        index_input_(group.input_index(node.operands[1])),
        bytes_(static_cast<int64_t>(size_of(node.dtype))),
        copy_(rectangle_copy(bytes_)),
        read_indices_(group.input(index_input_).dtype, DType::i64),
        rule_(group.graph, node, node.as<Gather>().axis) {
    const Node& data = group.input(data_input_);
    Strides lanes = data.strides;
    stride_ = std::exchange(lanes[node.as<Gather>().axis], 0);
    data_ = space.add(data.shape, lanes);
    indices_ = space.add(group.input(index_input_).shape, group.input(index_input_).strides);
  }

  const void* operator()(const Frame& frame, const Tile& tile, void* to) const {
    const Patch data = frame.patch(data_, tile);
    const Patch indices = frame.patch(indices_, tile);
    const bool whole_rows = indices.steps.column == 0;
    std::array<int64_t, tile_elements> buffer;
    for (int64_t row = 0; row < tile.rows; ++row) {
      const void* first = advance(frame.input(index_input_), indices.at(row) * read_indices_.from_bytes());
      const auto* index = static_cast<const int64_t*>(
          read_indices_.dense(first, indices.steps.column, whole_rows ? 1 : tile.columns, buffer.data()));
      const void* from = advance(frame.input(data_input_), data.at(row) * bytes_);
      void* next = advance(to, row * tile.columns * bytes_);
      if (whole_rows) {
        copy_(next, {0, 1}, advance(from, rule_(*index) * stride_ * bytes_), data.steps, 1, tile.columns);
      } else {
        const auto pick = bytes_ == 1   ? &GatherFetch::pick<1>
                          : bytes_ == 2 ? &GatherFetch::pick<2>
                          : bytes_ == 4 ? &GatherFetch::pick<4>
                                        : &GatherFetch::pick<8>;
        (this->*pick)(next, from, data.steps.column, index, tile.columns);
      }
    }
    return to;
  }

 private:
  template <int64_t bytes>
  void pick(void* to, const void* from, int64_t step, const int64_t* index, int64_t count) const {
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(advance(to, i * bytes), advance(from, (i * step + rule_(index[i]) * stride_) * bytes), bytes);
  }

  size_t data_input_;
  size_t index_input_;
  int64_t bytes_;
  RectangleCopy copy_;
  Transfer read_indices_;
  IndexRule rule_;
  int64_t stride_ = 0;
  Track data_ = 0;
  Track indices_ = 0;
};

class ConcatFetch {
 public:
  ConcatFetch(const Group& group, const Node& node, Space& space)
      : coordinate_(space.add_coordinate(node.shape, node.as<Concat>().axis)) {
    const int64_t axis = node.as<Concat>().axis;
    int64_t begin = 0;
    for (const NodeId id : node.operands) {
      const Node& part = group.graph[id];
      const Range range{begin, begin + part.shape[axis]};
      parts_.push_back({group.input_index(id), range, space.add(node.shape, part.strides), begin * part.strides[axis],
                        Transfer(part.dtype, node.dtype)});
      begin = range.end;
    }
  }

  const void* operator()(const Frame& frame, const Tile& tile, void* to) const {
    const Patch coordinate = frame.patch(coordinate_, tile);
    const int64_t last = coordinate.at(tile.rows - 1, tile.columns - 1);
    auto part = std::ranges::upper_bound(parts_, coordinate.start, {}, [](const Part& p) { return p.range.end; });
    for (; part != parts_.end() && part->range.begin <= last; ++part) {
      const auto covered = [&](int64_t step, int64_t count) {
        return step == 0 ? Range{0, count} : inside(coordinate.start - part->range.begin, 1, count, part->range.size());
      };
      const Range rows = covered(coordinate.steps.row, tile.rows);
      const Range columns = covered(coordinate.steps.column, tile.columns);
      const Patch source = frame.patch(part->track, tile);
      const int64_t offset = source.at(rows.begin, columns.begin) - part->origin;
      part->copy(advance(to, (rows.begin * tile.columns + columns.begin) * part->copy.to_bytes()), tile.dense(),
                 advance(frame.input(part->input), offset * part->copy.from_bytes()), source.steps, rows.size(),
                 columns.size());
    }
    return to;
  }

 private:
  struct Part {
    size_t input;
    Range range;  ///< Along the axis.
    Track track;
    int64_t origin;  ///< The track's value at the part's first element.
    Transfer copy;
  };

  Track coordinate_;
  std::vector<Part> parts_;
};

class PadFetch {
 public:
  PadFetch(const Group& group, const Node& node, Space& space)
      : input_(group.input_index(node.operands[0])),
        mode_(node.as<Pad>().mode),
        bytes_(static_cast<int64_t>(size_of(node.dtype))),
        copy_(rectangle_copy(bytes_)),
        read_fill_(group.graph.operand(node, 1).dtype, node.dtype) {
    const Node& fill = group.graph.operand(node, 1);
    if (fill.is<Literal>()) {
      literal_ = fill.as<Literal>().word;
    } else {
      fill_input_ = group.input_index(node.operands[1]);
    }
    const Node& data = group.input(input_);
    Strides unpadded = data.strides;
    for (size_t axis = 0; axis < node.shape.size(); ++axis) {
      if (node.shape[axis] == data.shape[axis]) continue;
      axes_.push_back({space.add_coordinate(node.shape, axis), node.as<Pad>().before[axis], data.shape[axis],
                       std::exchange(unpadded[axis], 0)});
    }
    base_ = space.add(data.shape, unpadded);
  }

  const void* operator()(const Frame& frame, const Tile& tile, void* to) const {
    Word fill;
    read_fill_(&fill.bits, {0, 1}, fill_input_ ? frame.input(*fill_input_) : &literal_.bits, {0, 1}, 1, 1);
    const Patch base = frame.patch(base_, tile);
    std::array<Patch, max_rank> coordinates;
    for (size_t i = 0; i < axes_.size(); ++i) coordinates[i] = frame.patch(axes_[i].coordinate, tile);

    for (int64_t row = 0; row < tile.rows; ++row) {
      // The row runs along a padded axis, or else along this stand-in.
      Axis along{0, 0, tile.columns, base.steps.column};
      int64_t start = 0;
      int64_t offset = base.at(row);
      bool outside = false;
      for (size_t i = 0; i < axes_.size(); ++i) {
        const int64_t position = coordinates[i].at(row) - axes_[i].before;
        if (coordinates[i].steps.column != 0) {
          along = axes_[i];
          start = position;
        } else {
          const int64_t source = padded_source(position, axes_[i].size, mode_);
          outside = outside || source < 0;
          offset += source * axes_[i].stride;
        }
      }
      const auto write = [&](Range columns, int64_t source) {
        if (columns.size() == 0) return;
        void* target = advance(to, (row * tile.columns + columns.begin) * bytes_);
        const void* from =
            source < 0 ? &fill.bits : advance(frame.input(input_), (offset + source * along.stride) * bytes_);
        copy_(target, {0, 1}, from, {0, source < 0 ? 0 : along.stride}, 1, columns.size());
      };
      const Range middle = outside ? Range{} : inside(start, 1, tile.columns, along.size);
      write(middle, start + middle.begin);
      for (const Range border : {Range{0, middle.begin}, Range{middle.end, tile.columns}}) {
        if (mode_ == PadMode::constant) {
          write(border, -1);
        } else {
          for (int64_t i = border.begin; i < border.end; ++i)
            write({i, i + 1}, padded_source(start + i, along.size, mode_));
        }
      }
    }
    return to;
  }

 private:
  struct Axis {
    Track coordinate;
    int64_t before;
    int64_t size;
    int64_t stride;
  };

  size_t input_;
  PadMode mode_;
  int64_t bytes_;
  RectangleCopy copy_;
  Transfer read_fill_;
  Word literal_;
  std::optional<size_t> fill_input_;
  std::vector<Axis> axes_;  ///< The padded ones.
  Track base_ = 0;          ///< The offset along the others.
};

}  // namespace

IndexRule::IndexRule(const Graph& graph, const Node& node, int64_t axis)
    : operation_(name_of(node.op)),
      size_(graph.operand(node, 0).shape[axis]),
      dtype_(graph.operand(node, 1).dtype),
      least_(is_signed_integer(dtype_) ? -size_ : 0) {}

void IndexRule::refuse(int64_t index) const { refuse_index(operation_, index, dtype_, size_); }

Instruction make_fetch(const Group& group, const Node& node, Space& space) {
  if (node.is<Iota>()) return make_iota(node, space);
  if (node.is<Pool>()) return make_pool(group, node, space);
  if (node.is<Gather>()) return {.run = GatherFetch(group, node, space), .dtype = node.dtype, .cost = 4};
  if (node.is<Concat>()) return {.run = ConcatFetch(group, node, space), .dtype = node.dtype, .cost = 2};
  return {.run = PadFetch(group, node, space), .dtype = node.dtype, .cost = 2};
}

}  // namespace rabbet::detail::cpu
