#include "backends/cuda/codegen/channel_chain.h"

#include <ranges>
#include <set>

#include "backends/cuda/codegen/leading_to.h"

namespace rabbet::detail::cuda {

std::optional<ChannelChain> ChannelChain::of(const Graph& graph, NodeId result, size_t channel_axis) {
  const std::set<NodeId> nodes = elementwise_leading_to(graph, result);
  ChannelChain chain{.result = result, .channel_axis = channel_axis, .nodes = {nodes.begin(), nodes.end()}};
  const Shape& shape = graph[result].shape;
  for (const NodeId id : std::views::reverse(nodes)) {
    const Node& node = graph[id];
    if (node.is<Elementwise>()) continue;
    if (chain.source == no_node && node.shape == shape) {
      chain.source = id;
    } else {
      if (!node.is<Input>()) return std::nullopt;
      Strides strides = broadcast_strides(node.shape, node.strides, shape.size());
      strides[channel_axis] = 0;
      if (strides != Strides(shape.size(), 0)) return std::nullopt;
    }
  }
  return chain.source != no_node ? std::optional(chain) : std::nullopt;
}

std::string ChannelChain::write(Writer& writer, const Graph& graph, Vector from, Vector to) const {
  const std::string name = cat("chain", result);
  writer.line("const auto ", name, " = [&](const Array<", from.dtype, ", ", from.count, ">& x, int channel) {");
  if (source == result && from == to) {
    writer.line("return x;");
  } else {
    writer.line("Array<", compute_type(to.dtype), ", ", to.count, "> y{};");
    writer.line("UNROLL for (int i = 0; i < ", from.count, "; ++i) {");
    for (const NodeId id : nodes) {
      const Node& node = graph[id];
      if (id == source) {
        writer.define(id, "to_compute(x[i])");
      } else if (node.is<Input>()) {
        const Strides strides = broadcast_strides(node.shape, node.strides, graph[result].shape.size());
        const std::string vector = writer.operand(id, {strides[channel_axis]});
        writer.define(id, cat("to_compute(*", vector, ".address({channel + i}))"));
      } else {
        writer.define_elementwise(id);
      }
    }
    writer.line("y[i] = ", writer.value_as(result, to.dtype), ';');
    writer.line('}');
    writer.line("return to_storage<", to.dtype, ">(y);");
  }
  writer.line("};");
  return name;
}

}  // namespace rabbet::detail::cuda
