#include "backends/cuda/depthwise/channel_norm.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/codegen/leading_to.h"

namespace rabbet::detail::cuda {

ChannelNorm::ChannelNorm(const Graph& graph, NodeId permuted)
    : graph_(&graph),
      permuted_(permuted),
      result_(graph.outputs[0]),
      channel_axis_(inverse_order(graph[permuted].as<Permute>().order)[1]) {}

std::optional<ChannelNorm> ChannelNorm::of(const Group& group) {
  const Graph& graph = group.graph;
  const auto permuted = std::ranges::find_if(graph.nodes, &Node::is<Permute>);
  if (graph.outputs.size() != 1 || permuted == graph.nodes.end() || permuted->shape.size() < 3 ||
      permuted->shape != group.output(0).shape)
    return std::nullopt;
  const ChannelNorm norm(graph, static_cast<NodeId>(permuted - graph.nodes.begin()));
  const std::set<NodeId> nodes = norm.all_nodes();
  const bool works = group.output(0).is<Elementwise>() &&
                     std::ranges::all_of(nodes, [&](NodeId id) { return norm.can_compute(id); }) &&
                     std::ranges::any_of(nodes, [&](NodeId id) { return graph[id].is<Reduce>(); });
  return works ? std::optional(norm) : std::nullopt;
}

bool ChannelNorm::can_compute(NodeId id) const {
  const Node& node = (*graph_)[id];
  const Shape& shape = (*graph_)[result_].shape;
  if (id == permuted_) return true;
  if (node.is<Input>()) {
    Strides strides = strides_of(id);
    return std::exchange(strides[channel_axis_], 0) != 0 && strides == Strides(shape.size(), 0);
  }
  if (const auto* op = std::get_if<Reduce>(&node.op)) {
    return op->kind == Reduction::sum && op->axes == Axes{channel_axis_} &&
           compute_type(op->operand_type) == DType::f32 && graph_->operand(node, 0).shape == shape;
  }
  return node.is<Elementwise>() && id > permuted_ && (node.shape == shape || is_one_a_pixel(id));
}

bool ChannelNorm::is_one_a_pixel(NodeId id) const {
  Shape shape = (*graph_)[result_].shape;
  shape[channel_axis_] = 1;
  return (*graph_)[id].shape == shape;
}

Strides ChannelNorm::strides_of(NodeId id) const {
  return broadcast_strides((*graph_)[id].shape, (*graph_)[id].strides, (*graph_)[result_].shape.size());
}

Strides ChannelNorm::result_strides() const {
  return permuted(strides_of(result_), inverse_order((*graph_)[permuted_].as<Permute>().order));
}

std::set<NodeId> ChannelNorm::all_nodes() const {
  return leading_to(*graph_, result_, [&](NodeId id) { return id > permuted_; });
}

void ChannelNorm::write_pass(Writer& writer, NodeId id, const std::string& statement) const {
  const auto is_known = [&](NodeId node) { return node != id && is_one_a_pixel(node); };
  writer.line("UNROLL for (int i = 0; i < Reducer::vector_width; ++i) {");
  for (const NodeId needed :
       leading_to(*graph_, id, [&](NodeId node) { return node > permuted_ && !is_known(node); })) {
    if (is_known(needed)) continue;
    if (needed == result_) continue;  // its store rounds it
    writer.define(needed,
                  (*graph_)[needed].is<Elementwise>() ? writer.formula(needed) : cat("to_compute(x", needed, "[i])"));
  }
  writer.line(statement);
  writer.line('}');
}

std::string ChannelNorm::write(Writer& writer, int64_t copy_width) const {
  const Graph& graph = *graph_;
  const std::set<NodeId> nodes = all_nodes();
  writer.line("const auto normalize = [&]<class Reducer>(const Reducer& reducer) {");
  for (const NodeId id : nodes) {
    if (!graph[id].is<Input>()) continue;
    const OperandLayout layout{&graph[id], {strides_of(id)[channel_axis_]}};
    writer.line("const auto x", id, " = reducer.template load<", layout.access(0, copy_width), ">(",
                writer.operand(id, layout.strides), ");");
  }
  writer.line("reducer.for_each_pixel([&](const auto& x", permuted_, ") {");
  for (const NodeId id : nodes) {
    if (graph[id].is<Reduce>()) {
      const NodeId term = graph[id].operands[0];
      writer.line("f32 part", id, " = 0;");
      write_pass(writer, term, cat("part", id, " += ", writer.value_as(term, DType::f32), ';'));
      writer.define(id, cat("reducer.sum(part", id, ')'));
    } else if (is_one_a_pixel(id)) {
      writer.define_elementwise(id);
    }
  }
  writer.line("Array<", compute_type(graph[result_].dtype), ", Reducer::vector_width> y;");
  write_pass(writer, result_, cat("y[i] = ", writer.formula(result_), ';'));
  writer.line("return to_storage<", graph[result_].dtype, ">(y);");
  writer.line("});");
  writer.line("};");
  return "normalize";
}

}  // namespace rabbet::detail::cuda
