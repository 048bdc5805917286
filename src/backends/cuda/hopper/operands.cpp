#include "backends/cuda/hopper/operands.h"

#include "graph/contraction.h"

namespace rabbet::detail::cuda::hopper {
namespace {

void set_widths(GroupParams& params, const Graph& graph, const GemmInputs& inputs) {
  params.filters = fast_divmod(inputs.group_filters);
  params.channels = graph[inputs.b].shape[1];
  params.span = inputs.channels;
}

}  // namespace

TensorMapSpec with_box(TensorMapSpec spec, int64_t rows, int64_t lines) {
  spec.box_rows = rows;
  spec.box_lines = lines;
  return spec;
}

std::string name_of(Groups groups) { return cat("Groups(", static_cast<int>(groups), ')'); }

void bind_groups(Writer& writer, GroupParams& params, const Graph& graph, const GemmInputs& inputs) {
  if (inputs.groups == Groups::none) return;
  set_widths(params, graph, inputs);
  writer.bind(params.image, inputs.a);
  writer.bind(params.weights, inputs.b);
  const Shape image = as_3d(std::span(graph[inputs.a].shape).subspan(2), 1);
  std::tie(params.depth, params.height, params.width) = std::tie(image[0], image[1], image[2]);
  if (!inputs.has_depth()) params.depth = 1;  // a pointwise convolution counts each plane as an image
  params.pitch = pixel_stride(graph[inputs.a]).value_or(0);
}

Packing permuted_weights(const Group& group, const GemmInputs& inputs, DeviceImpl& device) {
  constexpr int64_t threads = 256;
  const int64_t count = group.graph[inputs.b].size();
  Group alone;
  const NodeId from = alone.graph.append({Input{}, {}, DType::f32, {count}, {1}});
  Writer writer(alone);
  const std::array arguments{writer.operand(from, {inputs.b_strides[1], 1}), writer.patched("f32*", ParamPatch::output),
                             writer.integer(inputs.channels), writer.integer(count)};
  writer.line("permute_weights(", join(arguments, ", "), ");");
  KernelSpec spec = writer.finish({"hopper/device/back_to_back.cuh"}, {threads},
                                  {{ceil_div(count, threads), 1, threads}}, "permute_weights");
  return packing_by(std::move(spec), device, {group.input_index(inputs.b), "permuted", count * sizeof(float)});
}

Packing block_diagonal(const Group& group, const GemmInputs& inputs, DeviceImpl& device) {
  constexpr int64_t threads = 256;
  const Node& weights = group.graph[inputs.b];
  const int64_t taps = element_count(inputs.filter);
  const int64_t count = weights.shape[0] * taps * inputs.channels;
  Group copy;
  const NodeId from = copy.graph.append({Input{}, {}, DType::u16, {count}, {1}});
  copy.graph.outputs = {copy.graph.add_copy(from, {1})};
  Writer writer(copy);
  auto& params = writer.param<GroupParams>("GroupParams", "groups");
  set_widths(params, group.graph, inputs);
  writer.bind(params.weights, from);
  const std::array arguments{writer.operand(copy.graph.outputs[0], {1}) + ".data", writer.integer(taps),
                             writer.integer(count)};
  writer.line("spread_weights(p.groups, ", join(arguments, ", "), ");");
  KernelSpec spec = writer.finish({"hopper/device/groups.cuh"}, {threads}, {{ceil_div(count, threads), 1, threads}});
  return packing_by(
      std::move(spec), device,
      {group.input_index(inputs.b), cat("block-diagonal/", inputs.group_filters), count * size_of(weights.dtype)});
}

}  // namespace rabbet::detail::cuda::hopper
