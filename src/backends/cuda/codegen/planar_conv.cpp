#include "backends/cuda/codegen/planar_conv.h"

namespace rabbet::detail::cuda {

std::optional<PlanarConv> PlanarConv::of(const Group& group, NodeId last, const Strides& output_strides) {
  const Graph& graph = group.graph;
  const Node& conv = *group.anchor();
  const size_t rank = conv.shape.size();
  if (conv.as<Conv>().transposed || rank > 4 || graph.outputs.size() != 1) return std::nullopt;
  std::optional<Epilogue> epilogue = Epilogue::of(group, last);
  if (!epilogue || epilogue->gemms.size() != 1 || &graph[epilogue->gemms[0]] != &conv) return std::nullopt;

  const Window& window = conv.as<Conv>().window;
  const auto slide = [&](size_t axis) {
    return Slide{graph.operand(conv, 0).shape[axis], conv.shape[axis],
                 graph.operand(conv, 1).shape[axis], window.stride[axis - 2],
                 window.dilation[axis - 2],          window.before[axis - 2]};
  };
  const auto planar = [&](const Shape& shape, const Strides& strides) {
    const Strides s = broadcast_strides(shape, strides, rank);
    return rank == 4 ? Strides{s[0], s[2], s[3], s[1]} : Strides{0, s[0], s[2], s[1]};
  };
  const Node& input = graph.operand(conv, 0);
  const int64_t batch = conv.shape[0];
  return PlanarConv{.graph = &graph,
                    .input_id = conv.operands[0],
                    .weight_id = conv.operands[1],
                    .input_layout = {&input, planar(input.shape, input.strides)},
                    .output_layout = {&group.output(0), planar(conv.shape, output_strides)},
                    .epilogue = std::move(*epilogue),
                    .images = rank == 4 ? batch : 1,
                    .rows = rank == 4 ? slide(2) : Slide{batch, batch},
                    .columns = slide(rank - 1)};
}

void PlanarConv::declare(Writer& writer, const std::string& type, const Shape& blocks, int64_t block_rows) const {
  auto& params = writer.param<PlanarConvParams<>>(type, "kernel");
  writer.bind(params.input, input_id, input_layout.strides);
  writer.bind(params.weights, weight_id);
  writer.bind(params.result, graph->outputs[0], output_layout.strides);
  writer.bind_backward(params.backward);
  std::tie(params.height, params.result_height, params.rows_before) =
      std::tie(rows.size, rows.result_size, rows.before);
  std::tie(params.width, params.result_width, params.columns_before) =
      std::tie(columns.size, columns.result_size, columns.before);
  params.filters = filters();
  params.blocks = index_space<4>(blocks);
  params.block_rows = block_rows;
}

std::string PlanarConv::write_lambdas(Writer& writer, int64_t vector_width) const {
  writer.define_immediates();
  const std::string values = epilogue.bias == no_node ? cat("Array<f32, ", vector_width, ">{}")
                                                      : cat("to_compute(load_vector<", vector_width, ">(",
                                                            writer.operand(epilogue.bias, {}), " + filter))");
  writer.line("const auto bias = [&](Index filter) { return ", values, "; };");
  return "bias, " + epilogue.write(writer, vector_width);
}

}  // namespace rabbet::detail::cuda
