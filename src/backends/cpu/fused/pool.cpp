// Pooling, as one pass over a row of results for each cell of the window.
#include <algorithm>
#include <utility>

#include "backends/cpu/fused/fetch.h"

namespace rabbet::detail::cpu {
namespace {

class PoolFetch {
 public:
  PoolFetch(const Group& group, const Node& node, DType type, Space& space)
      : input_(group.input_index(node.operands[0])),
        kind_(node.as<Pool>().kind),
        initial_(Word::of(kind_ == Pooling::max ? lowest_value(type) : Value{}, type)),
        read_(node.dtype, type),
        write_counts_(DType::f64, type),
        fill_(rectangle_copy(size_of(type))),
        combine_(elementwise_loop(kind_ == Pooling::max ? Fn::maximum : Fn::add, type)),
        divide_(elementwise_loop(Fn::divide, type)) {
    const auto& [kind, size, window, ceil_mode] = node.as<Pool>();
    const Node& image = group.input(input_);
    Strides planes = image.strides;
    for (size_t i = 0; i < size.size(); ++i) {
      axes_.push_back({space.add_coordinate(node.shape, i + 2), size[i], window.stride[i], window.dilation[i],
                       window.before[i], window.after[i], image.shape[i + 2], std::exchange(planes[i + 2], 0)});
    }
    plane_ = space.add(node.shape, planes);
  }

  const void* operator()(const Frame& frame, const Tile& tile, void* to) const {
    fill_(to, {0, 1}, &initial_.bits, {}, 1, tile.size());
    const Patch plane = frame.patch(plane_, tile);
    std::array<Patch, max_rank> coordinates;
    for (size_t i = 0; i < axes_.size(); ++i) coordinates[i] = frame.patch(axes_[i].coordinate, tile);

    Row row{.image = frame.input(input_), .coordinates = coordinates.data()};
    for (; row.index < tile.rows; ++row.index) {
      row.results = advance(to, row.index * tile.columns * read_.to_bytes());
      visit(row, 0, plane.at(row.index), plane.steps.column, {0, tile.columns});
      if (kind_ != Pooling::max) average(row, tile.columns);
    }
    return to;
  }

 private:
  struct Axis {
    Track coordinate;
    int64_t taps;
    int64_t stride;
    int64_t dilation;
    int64_t before;
    int64_t after;
    int64_t size;
    int64_t memory_stride;
  };

  struct Row {
    const void* image;
    const Patch* coordinates;
    int64_t index = 0;
    void* results = nullptr;
  };

  /// Takes in the cells along this axis and the later ones, which column c finds at offset + c * step.
  void visit(const Row& row, size_t i, int64_t offset, int64_t step, Range columns) const {
    if (i == axes_.size()) {
      take(row, offset, step, columns);
      return;
    }
    const Axis& axis = axes_[i];
    const int64_t start = row.coordinates[i].at(row.index) * axis.stride - axis.before;
    const int64_t advance = row.coordinates[i].steps.column * axis.stride;
    const Range taps = advance == 0 ? inside(start, axis.dilation, axis.taps, axis.size) : Range{0, axis.taps};
    for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
      const int64_t position = start + tap * axis.dilation;
      const Range reached = advance == 0 ? columns : inside(position, advance, columns.end, axis.size);
      if (reached.size() == 0) continue;
      visit(row, i + 1, offset + position * axis.memory_stride, step + advance * axis.memory_stride, reached);
    }
  }

  void take(const Row& row, int64_t offset, int64_t step, Range columns) const {
    std::array<std::uint64_t, tile_elements> buffer;
    const void* first = advance(row.image, (offset + columns.begin * step) * read_.from_bytes());
    void* results = advance(row.results, columns.begin * read_.to_bytes());
    combine_(results, read_.dense(first, step, columns.size(), buffer.data()), nullptr, results, columns.size());
  }

  double cells_under(const Row& row, int64_t column) const {
    double cells = 1;
    for (size_t i = 0; i < axes_.size(); ++i) {
      const Axis& axis = axes_[i];
      const int64_t start = row.coordinates[i].at(row.index, column) * axis.stride;
      const Range taps = kind_ == Pooling::average
                             ? inside(start - axis.before, axis.dilation, axis.taps, axis.size)
                             : inside(start, axis.dilation, axis.taps, axis.before + axis.size + axis.after);
      cells *= static_cast<double>(taps.size());
    }
    return cells;
  }

  void average(const Row& row, int64_t columns) const {
    const bool varies = std::any_of(row.coordinates, row.coordinates + axes_.size(),
                                    [](const Patch& coordinate) { return coordinate.steps.column != 0; });
    std::array<double, tile_elements> cells;
    for (int64_t column = 0; column < (varies ? columns : 1); ++column) cells[column] = cells_under(row, column);
    std::array<double, tile_elements> buffer;
    divide_(row.results, write_counts_.dense(cells.data(), varies, columns, buffer.data()), nullptr, row.results,
            columns);
  }

  size_t input_;
  Pooling kind_;
  Word initial_;
  Transfer read_;
  Transfer write_counts_;
  RectangleCopy fill_;
  Loop combine_;
  Loop divide_;
  std::vector<Axis> axes_;
  Track plane_ = 0;
};

}  // namespace

Instruction make_pool(const Group& group, const Node& node, Space& space) {
  double cells = 1;
  for (const int64_t size : node.as<Pool>().size) cells *= static_cast<double>(size);
  // A long running sum would drift in f32.
  const DType type = node.as<Pool>().kind != Pooling::max && cells > 256 ? DType::f64 : compute_type(node.dtype);
  return {.run = PoolFetch(group, node, type, space),
          .dtype = type,
          .cost = static_cast<int64_t>(std::min(2 * cells, 1e6))};
}

}  // namespace rabbet::detail::cpu
