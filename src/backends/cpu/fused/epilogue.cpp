#include "backends/cpu/fused/epilogue.h"

#include "backends/cpu/fused/kernels.h"
#include "backends/cpu/fused/translator.h"

namespace rabbet::detail::cpu {
namespace {

std::vector<const void*> inputs_and(const Launch& launch, const void* last) {
  std::vector<const void*> inputs(launch.inputs.size() + 1, last);
  std::ranges::copy(launch.inputs, inputs.begin());
  return inputs;
}

class TwoPassKernel final : public Kernel {
 public:
  TwoPassKernel(const Group& group, const KernelBuilder& build_anchor) {
    const NodeId anchor = group.anchor_id();
    const Node& output = group.output(0);
    in_place_ = group.graph.outputs.size() == 1 && output.spec() == group.anchor()->spec() &&
                is_dense(output.shape, output.strides);
    const Strides strides = dense_strides(group.anchor()->shape, output.shape == group.anchor()->shape
                                                                     ? memory_order(output.shape, output.strides)
                                                                     : row_major_order(group.anchor()->shape.size()));

    // The inputs keep their places, so that one list of addresses serves both passes.
    Group head = group;
    for (Node& node : head.graph.nodes) {
      if (node.role() == Role::elementwise) node = {.op = Literal{}};
    }
    head.graph.outputs = {anchor};
    head.graph[anchor].strides = strides;
    const std::vector<int> uses = group.graph.use_counts();
    for (const NodeId id : head.graph.inputs) std::get<Input>(head.graph[id].op).constant &= uses[id] == 1;
    head_ = build_anchor(head);

    Group tail = group;
    replace_by_input(tail, anchor, strides);
    tail_ = make_map(tail);

    packings = head_->packings;
    product_offset_ = static_cast<int64_t>(round_up(head_->workspace_bytes, 64));
    workspace_bytes = product_offset_ + (in_place_ ? 0 : byte_count(group.anchor()->spec()));
  }

  void launch(const Launch& launch) const override {
    void* product = in_place_ ? launch.outputs[0] : advance(launch.workspace, product_offset_);
    head_->launch({launch.inputs, {&product, 1}, launch.workspace, launch.stream});
    tail_->launch({inputs_and(launch, product), launch.outputs, nullptr, launch.stream});
  }

 private:
  std::unique_ptr<Kernel> head_;
  std::unique_ptr<Kernel> tail_;
  bool in_place_ = false;
  int64_t product_offset_ = 0;
};

}  // namespace

size_t column_axis(const Group& group) { return group.anchored_by<Conv>() ? 1 : group.anchor()->shape.size() - 1; }

BlockEpilogue::BlockEpilogue(const Group& group, DType type, int64_t pitch, int64_t max_columns)
    : interpreter_(group.anchor()->shape), pitch_(pitch), element_bytes_(static_cast<int64_t>(size_of(type))) {
  Shape shape = group.anchor()->shape;
  const auto axis = static_cast<int64_t>(column_axis(group));
  const Axes row_axes = axes_among(row_major_order(shape.size()), {axis}, false);
  Axes order = row_axes;
  order.push_back(axis);
  shape[axis] = pitch;

  // The block is read as a window on a whole product, with the same pitch, that exists nowhere.
  Group rest = group;
  replace_by_input(rest, group.anchor_id(), dense_strides(shape, order));
  rest.graph.nodes.back().dtype = type;
  Translator translator(rest, interpreter_);
  rows_ = interpreter_.space.nest(row_axes);
  columns_ = interpreter_.space.nest({axis});
  // Tall tiles suit an output or an operand that is channels first.
  const bool crossed = interpreter_.space.crossing_loop(columns_.last) != columns_.last;
  interpreter_.space.cut_exactly(rows_.last, columns_.last, (crossed ? 2 : 1) * tile_elements,
                                 crossed ? std::min<int64_t>(max_columns, 16) : max_columns);
  by_column_ = translator.hoist_columns();
  body_ = translator.begin_tiles();
  for (size_t output = 0; output < group.graph.outputs.size(); ++output) translator.store(output);
  interpreter_.finish();
}

void BlockEpilogue::run(const Launch& launch, const void* block, Range rows, Range columns) const {
  const Space& space = interpreter_.space;
  const auto origin = reinterpret_cast<std::uintptr_t>(block) - (rows.begin * pitch_ + columns.begin) * element_bytes_;
  const std::vector<const void*> inputs = inputs_and(launch, reinterpret_cast<const void*>(origin));
  Frame frame(interpreter_, inputs, launch.outputs);
  const Tile largest = space.first_tile();
  Tile tile;
  for (int64_t column = columns.begin; column < columns.end; column += tile.columns) {
    tile.index[columns_.last] = column;
    tile.columns = std::min(largest.columns, columns.end - column);
    tile.rows = std::min(largest.rows, rows.size());
    frame.run(by_column_, tile);
    for (int64_t row = rows.begin; row < rows.end; row += tile.rows) {
      space.seek_element(tile, rows_, row);
      tile.rows = std::min({largest.rows, rows.end - row, space.size(rows_.last) - tile.index[rows_.last]});
      frame.run(body_, tile);
    }
  }
}

std::unique_ptr<Kernel> with_separate_epilogue(const Group& group, const KernelBuilder& build_anchor) {
  return std::make_unique<TwoPassKernel>(group, build_anchor);
}

}  // namespace rabbet::detail::cpu
