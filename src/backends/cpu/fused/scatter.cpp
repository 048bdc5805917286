// A scatter copies its data and applies the updates in order. The rest of its group then reads that from memory.
#include <algorithm>
#include <utility>

#include "backends/cpu/fused/fetch.h"
#include "backends/cpu/fused/kernels.h"
#include "core/parallel.h"

namespace rabbet::detail::cpu {
namespace {

Fn combiner_of(ScatterMode mode) {
  constexpr std::array combiners{Fn::copy, Fn::add, Fn::multiply, Fn::minimum, Fn::maximum};
  return combiners.at(static_cast<size_t>(mode));
}

/// Writes one scatter's result, in its compute type.
class Scatterer {
 public:
  Scatterer(const Group& group, const Node& node, const Strides& strides)
      : data_input_(group.input_index(node.operands[0])),
        index_input_(group.input_index(node.operands[1])),
        update_input_(group.input_index(node.operands[2])),
        copy_data_(make_copy(group.input(data_input_), compute_type(node.dtype), strides)),
        read_index_(group.input(index_input_).dtype, DType::i64),
        read_updates_(group.input(update_input_).dtype, compute_type(node.dtype)),
        combine_(elementwise_loop(combiner_of(node.as<Scatter>().mode), compute_type(node.dtype))),
        rule_(group.graph, node, node.as<Scatter>().axis),
        space_(places_of(group, node)) {
    const int64_t axis = node.as<Scatter>().axis;
    Strides lanes = strides;
    stride_ = std::exchange(lanes[axis], 0);
    target_ = space_.add(node.shape, lanes);
    indices_ = space_.add(group.input(index_input_).shape, group.input(index_input_).strides);
    updates_ = space_.add(group.input(update_input_).shape, group.input(update_input_).strides);
    lanes_ = space_.nest(axes_among(memory_order(node.shape, strides), {axis}, false));
    const size_t along = space_.nest({axis}).last;
    // A tile holds every update of its lanes, so threads never meet.
    space_.cut(along, lanes_.last, space_.size(along) * max_columns, max_columns);
  }

  void run(const Launch& launch, void* result) const {
    copy_data_->launch({launch.inputs.subspan(data_input_, 1), {&result, 1}, nullptr, launch.stream});
    const int64_t grain = ceil_div<int64_t>(8192, space_.first_tile().size());
    parallel_ranges(space_.tile_count(lanes_), grain, [&](int64_t begin, int64_t end) {
      Tile tile;
      for (int64_t i = begin; i < end; ++i) {
        space_.seek(tile, lanes_, i);
        update(launch, result, tile);
      }
    });
  }

 private:
  static constexpr int64_t max_columns = 256;

  static Shape places_of(const Group& group, const Node& node) {
    Shape shape = node.shape;
    shape[node.as<Scatter>().axis] = group.graph.operand(node, 1).shape[node.as<Scatter>().axis];
    return shape;
  }

  void update(const Launch& launch, void* result, const Tile& tile) const {
    const Patch target = space_.patch(target_, tile);
    const Patch indices = space_.patch(indices_, tile);
    const Patch updates = space_.patch(updates_, tile);
    const int64_t run = indices.steps.column == 0 && target.steps.column == 1 ? tile.columns : 1;
    const int64_t bytes = read_updates_.to_bytes();
    std::array<int64_t, max_columns> index_buffer;
    std::array<std::uint64_t, max_columns> update_buffer;
    for (int64_t row = 0; row < tile.rows; ++row) {
      const auto* index = static_cast<const int64_t*>(
          read_index_.dense(advance(launch.inputs[index_input_], indices.at(row) * read_index_.from_bytes()),
                            indices.steps.column, tile.columns / run, index_buffer.data()));
      const void* values =
          read_updates_.dense(advance(launch.inputs[update_input_], updates.at(row) * read_updates_.from_bytes()),
                              updates.steps.column, tile.columns, update_buffer.data());
      for (int64_t column = 0; column < tile.columns; column += run) {
        void* place = advance(result, (target.at(row, column) + rule_(index[column]) * stride_) * bytes);
        combine_(advance(values, column * bytes), place, nullptr, place, run);
      }
    }
  }

  size_t data_input_;
  size_t index_input_;
  size_t update_input_;
  std::unique_ptr<Kernel> copy_data_;
  Transfer read_index_;
  Transfer read_updates_;
  Loop combine_;
  IndexRule rule_;
  Space space_;
  int64_t stride_ = 0;
  Track target_ = 0;
  Track indices_ = 0;
  Track updates_ = 0;
  Loops lanes_;
};

class ScatterKernel final : public Kernel {
 public:
  explicit ScatterKernel(const Group& group) {
    const Node& output = group.output(0);
    if (output.is<Scatter>() && group.graph.outputs.size() == 1 && !is_narrow_float(output.dtype)) {
      scatterers_.emplace_back(group, output, output.strides);
      return;
    }
    Group rest = group;
    for (NodeId id = 0; id < group.graph.size(); ++id) {
      const Node& node = group.graph[id];
      if (!node.is<Scatter>()) continue;
      const Strides strides = row_major_strides(node.shape);
      scatterers_.emplace_back(group, node, strides);
      replace_by_input(rest, id, strides);
      offsets_.push_back(static_cast<int64_t>(workspace_bytes));
      workspace_bytes += round_up(byte_count({node.shape, compute_type(node.dtype)}), 64);
    }
    rest_ = make_map(rest);
  }

  void launch(const Launch& launch) const override {
    if (!rest_) {
      scatterers_[0].run(launch, launch.outputs[0]);
      return;
    }
    std::vector<const void*> inputs(launch.inputs.begin(), launch.inputs.end());
    for (size_t i = 0; i < scatterers_.size(); ++i) {
      scatterers_[i].run(launch, advance(launch.workspace, offsets_[i]));
      inputs.push_back(advance(launch.workspace, offsets_[i]));
    }
    rest_->launch({inputs, launch.outputs, nullptr, launch.stream});
  }

 private:
  std::vector<Scatterer> scatterers_;
  std::vector<int64_t> offsets_;  ///< Of their results in the workspace.
  std::unique_ptr<Kernel> rest_;
};

}  // namespace

std::unique_ptr<Kernel> make_scatter(const Group& group) { return std::make_unique<ScatterKernel>(group); }

}  // namespace rabbet::detail::cpu
