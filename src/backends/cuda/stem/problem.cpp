#include "backends/cuda/stem/problem.h"

#include <algorithm>
#include <array>

namespace rabbet::detail::cuda {
namespace {

bool appends_zero_channels(const Graph& graph, const Node& node) {
  const auto* pad = std::get_if<Pad>(&node.op);
  return pad != nullptr && pad->mode == PadMode::constant && graph.literal_value(node.operands[1]) == 0.0 &&
         pad->before == Shape{0, 0, 0, 0} && pad->after == Shape{0, pad->after[1], 0, 0};
}

/// Looks through the casts, copies and padding that the passes put before a convolution.
NodeId unpadded(const Graph& graph, NodeId id) {
  const DType dtype = graph[id].dtype;
  while ((graph[id].is(Fn::cast) || graph[id].is(Fn::copy)) && graph[id].dtype == dtype) id = graph[id].operands[0];
  return appends_zero_channels(graph, graph[id]) ? graph[id].operands[0] : id;
}

/// Whether it takes the maximum of adjacent cells, of which one at least is no padding.
bool is_plain_max_pool(const Graph& graph, const Node& node) {
  const auto& pool = node.as<Pool>();
  const Window& window = pool.window;
  return pool.kind == Pooling::max && pool.size.size() == 2 && std::ranges::all_of(std::array{0, 1}, [&](int axis) {
           const int64_t last_start = (node.shape[axis + 2] - 1) * window.stride[axis] - window.before[axis];
           return window.dilation[axis] == 1 && window.before[axis] < pool.size[axis] &&
                  last_start < graph.operand(node, 0).shape[axis + 2];
         });
}

StemProblem::Axis axis_of(const Graph& graph, const Node& conv, const Node* pool, size_t axis) {
  const Window& window = conv.as<Conv>().window;
  StemProblem::Axis result{};
  result.image = graph.operand(conv, 0).shape[axis + 2];
  result.convolved = conv.shape[axis + 2];
  result.result = (pool != nullptr ? *pool : conv).shape[axis + 2];
  result.filter = graph.operand(conv, 1).shape[axis + 2];
  result.stride = window.stride[axis];
  result.dilation = window.dilation[axis];
  result.padding = window.before[axis];
  result.pool = result.pool_stride = 1;
  if (pool != nullptr) {
    result.pool = pool->as<Pool>().size[axis];
    result.pool_stride = pool->as<Pool>().window.stride[axis];
    result.pool_padding = pool->as<Pool>().window.before[axis];
  }
  return result;
}

/// By image, y, x and channel.
OperandLayout by_pixel(const Node& node, const Axes& order) {
  return {&node, permuted(permuted(broadcast_strides(node.shape, node.strides, 4), order), channels_last_order(4))};
}

}  // namespace

std::optional<StemProblem> StemProblem::of(const Group& group) {
  const Graph& graph = group.graph;
  if (graph.outputs.size() != 1 || group.output(0).shape.size() != 4) return std::nullopt;
  const std::optional<ChannelChain> last = ChannelChain::of(graph, graph.outputs[0], 1);
  const Node* pool = last && graph[last->source].is<Pool>() ? &graph[last->source] : nullptr;
  const NodeId convolved = pool != nullptr ? pool->operands[0] : graph.outputs[0];

  const std::optional<Epilogue> epilogue = Epilogue::of(group, convolved);
  if (!epilogue || epilogue->gemms.size() != 1 || !graph[epilogue->gemms[0]].is<Conv>()) return std::nullopt;
  const Node& conv = graph[epilogue->gemms[0]];
  const Node& filters = graph.operand(conv, 1);
  const bool is_tf32 = filters.dtype == DType::f32 && group.allow_tf32;
  if ((!is_16bit_float(filters.dtype) && !is_tf32) || conv.as<Conv>().transposed || conv.as<Conv>().groups != 1 ||
      !filters.is<Input>() || filters.shape[1] != 4 || !is_channels_last(filters.shape, filters.strides) ||
      filters.alignment < 8) {
    return std::nullopt;
  }
  if (pool != nullptr) {
    const bool is_like_filters = pool->dtype == filters.dtype || (is_8bit_integer(pool->dtype) && !is_tf32);
    if (!is_like_filters || !is_plain_max_pool(graph, *pool)) return std::nullopt;
  }

  NodeId prepared = unpadded(graph, conv.operands[0]);
  Axes order = row_major_order(4);
  if (graph[prepared].is<Permute>()) {
    order = graph[prepared].as<Permute>().order;
    prepared = graph[prepared].operands[0];
  }
  const std::optional<ChannelChain> before = ChannelChain::of(graph, prepared, order[1]);
  if (!before || !graph[before->source].is<Input>() || size_of(graph[before->source].dtype) > 4) return std::nullopt;
  return StemProblem{.before = *before,
                     .image_order = order,
                     .filters = conv.operands[1],
                     .has_constant_filters = filters.as<Input>().constant,
                     .is_tf32 = is_tf32,
                     .epilogue = *epilogue,
                     .after_pool = pool != nullptr ? last : std::nullopt,
                     .images = conv.shape[0],
                     .y = axis_of(graph, conv, pool, 0),
                     .x = axis_of(graph, conv, pool, 1)};
}

std::string StemProblem::kernel_type(const Group& group, std::string_view kernel, const Shape& settings,
                                     int64_t store_width) const {
  const OperandLayout image = by_pixel(group.graph[before.source], image_order);
  const OperandLayout result = by_pixel(group.output(0), row_major_order(4));
  const int64_t image_channels = image.node->shape[image_order[1]];
  return cat(kernel, "<Stem<", group.graph[filters].dtype, ", ", image.node->dtype, ", ", epilogue.bias_type(), ", ",
             result.node->dtype, ", StemForm{", image_channels, ", ", y.filter, ", ", x.filter, ", ",
             after_pool ? y.pool : 0, ", ", after_pool ? x.pool : 0, ", ",
             image_channels == 4 ? image.access(3, 4) : "Access::strided", ", ", result.access(3, store_width), "}>, ",
             join(settings, ", "), '>');
}

void StemProblem::call(Writer& writer, StemParams<>& params, const Group& group, int64_t epilogue_width,
                       int64_t store_width) const {
  const Graph& graph = group.graph;
  writer.bind(params.image, before.source, by_pixel(graph[before.source], image_order).strides);
  writer.bind(params.result, graph.outputs[0], by_pixel(group.output(0), row_major_order(4)).strides);
  writer.bind(params.filters, filters);
  writer.bind(params.bias, epilogue.bias);
  params.y = y;
  params.x = x;
  params.channels = channels();
  writer.define_immediates();
  const Node& image = graph[before.source];
  const DType dtype = graph[filters].dtype;
  const std::string prologue = before.write(writer, graph, {image.dtype, image.shape[image_order[1]]}, {dtype, 4});
  const std::string finish = epilogue.write(writer, epilogue_width);
  const DType pooled = graph[epilogue.result].dtype;
  const std::string last =
      after_pool ? after_pool->write(writer, graph, {pooled, store_width}, {group.output(0).dtype, store_width})
                 : "nullptr";
  if (after_pool && pooled != dtype)
    return writer.line(instance("pool_codes", dtype, pooled), "(p.kernel, ", prologue, ", ", finish, ", ", last, ");");
  writer.line("p.kernel(", prologue, ", ", finish, ", ", last, ");");
}

}  // namespace rabbet::detail::cuda
