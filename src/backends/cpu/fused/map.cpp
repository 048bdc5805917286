#include <algorithm>

#include "backends/cpu/fused/kernels.h"
#include "backends/cpu/fused/translator.h"
#include "core/parallel.h"

namespace rabbet::detail::cpu {
namespace {

void cut_for_map(Space& space, const Node& output) {
  const size_t column_loop = space.nest(memory_order(output.shape, output.strides)).last;
  const size_t crossing = space.crossing_loop(column_loop);
  if (crossing == column_loop) {
    space.cut(column_loop > 0 ? column_loop - 1 : space.nest({}).last, column_loop, tile_elements, tile_elements);
    return;
  }
  // An operand is transposed. Squarer tiles use the whole of each cache line on both sides.
  constexpr int64_t elements = 2 * tile_elements;
  const int64_t rows = std::clamp<int64_t>(space.size(crossing), 2, 32);
  space.cut(crossing, column_loop, elements, elements / rows / 16 * 16);
}

class MapKernel final : public Kernel {
 public:
  explicit MapKernel(const Group& group) : interpreter_(group.output(0).shape) {
    Translator translator(group, interpreter_);
    cut_for_map(interpreter_.space, group.output(0));
    body_ = translator.begin_tiles();
    for (size_t output = 0; output < group.graph.outputs.size(); ++output) translator.store(output);
    interpreter_.finish();
    tiles_ = interpreter_.space.tile_count(interpreter_.space.loops());
    grain_ = interpreter_.grain(interpreter_.space.first_tile().size());
    overwritable = overwritable_inputs(group);
  }

  void launch(const Launch& launch) const override {
    parallel_ranges(tiles_, grain_, [this, &launch](int64_t begin, int64_t end) {
      Frame frame(interpreter_, launch.inputs, launch.outputs);
      Tile tile;
      for (int64_t i = begin; i < end; ++i) {
        interpreter_.space.seek(tile, interpreter_.space.loops(), i);
        frame.run(body_, tile);
      }
    });
  }

 private:
  TileInterpreter interpreter_;
  Section body_ = 0;
  int64_t tiles_ = 0;
  int64_t grain_ = 0;
};

}  // namespace

std::unique_ptr<Kernel> make_map(const Group& group) { return std::make_unique<MapKernel>(group); }

std::unique_ptr<Kernel> make_copy(const Node& from, DType dtype, const Strides& strides) {
  Group group;
  Graph& graph = group.graph;
  const NodeId input = graph.append({.op = Input{}, .dtype = from.dtype, .shape = from.shape, .strides = from.strides});
  graph.outputs = {graph.add(Elementwise{Fn::copy, dtype}, {input})};
  graph.nodes.back().strides = strides;
  return make_map(group);
}

void replace_by_input(Group& group, NodeId id, Strides strides) {
  Graph& graph = group.graph;
  const NodeId input = graph.append(
      {.op = Input{}, .dtype = compute_type(graph[id].dtype), .shape = graph[id].shape, .strides = std::move(strides)});
  graph[id].op = Elementwise{Fn::copy, graph[id].dtype};
  graph[id].operands = {input};
}

std::vector<size_t> overwritable_inputs(const Group& group) {
  const Graph& graph = group.graph;
  if (graph.outputs.size() > 1) return {};
  std::vector<bool> read_elsewhere(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    if (node.role() == Role::elementwise || node.role() == Role::reduction) continue;
    for (const NodeId operand : node.operands) read_elsewhere[operand] = true;
  }
  std::vector<size_t> inputs;
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    const Node& input = group.input(i);
    if (!read_elsewhere[graph.inputs[i]] && !input.is_immediate() && input.spec() == group.output(0).spec())
      inputs.push_back(i);
  }
  return inputs;
}

Axes axes_among(Axes order, const Axes& axes, bool among) {
  std::erase_if(order, [&](int64_t axis) { return (std::ranges::find(axes, axis) != axes.end()) != among; });
  return order;
}

}  // namespace rabbet::detail::cpu
