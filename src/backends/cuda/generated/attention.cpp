// Sets up the kernel of device/attention.cuh.
#include "backends/cuda/generated/attention.h"

namespace rabbet::detail::cuda {

std::vector<NodeId> attention_operands(const Group& group) {
  const std::vector<NodeId>& operands = group.anchor()->operands;
  return {operands[0], operands[1], operands[2], group.graph.outputs[0], operands.back()};
}

std::string bias_arguments(const Group& group) {
  const Node& node = *group.anchor();
  if (node.operands.size() == 3) return "void, Access::strided, true, false";
  const Node& bias = group.graph.operand(node, 3);
  const size_t rank = node.shape.size();
  const OperandLayout layout{&bias, broadcast_strides(bias.shape, bias.strides, rank)};
  const bool has_pairs = bias.shape.back() % 2 == 0 && layout.is_vector(rank - 1, 2);
  return cat(bias.dtype, has_pairs ? ", Access::vector, " : ", Access::strided, ",
             spelled(layout.strides[rank - 2] == 0), ", ", spelled(node.as<Attention>().bias_fills));
}

Program generate_attention(const Group& group) {
  constexpr int threads = 128;
  constexpr int64_t tile_rows = 64;
  const Graph& graph = group.graph;
  const Node& node = *group.anchor();
  const auto& op = node.as<Attention>();
  const size_t rank = node.shape.size();

  const std::vector ids = attention_operands(group);
  std::vector<Strides> strides;
  strides.reserve(ids.size());
  for (const NodeId id : ids) strides.push_back(broadcast_strides(graph[id].shape, graph[id].strides, rank));
  const int64_t queries = node.shape[rank - 2];
  const int64_t key_size = graph[ids[1]].shape.back();
  // The leading axes are not merged, so that one kernel serves every batch size.
  Shape blocks(node.shape.begin(), node.shape.end() - 1);
  blocks.back() = ceil_div(queries, tile_rows);

  Writer writer(group);
  const std::string attention =
      writer.field(cat("Attention<", node.dtype, ", ", rank - 2, ", ", key_size, ", ", node.shape.back(), ", ",
                       spelled(op.zero_for_nan), ", ", bias_arguments(group), '>'),
                   "attention");
  writer.box(blocks);
  for (size_t i = 0; i < ids.size(); ++i) writer.operand(ids[i], strides[i]);
  const Word scale = Word::of({.real = op.scale}, DType::f32);
  writer.words({queries, graph[ids[1]].shape[rank - 2], static_cast<int64_t>(scale.bits)});
  writer.line(attention, "();");

  const auto tile_bytes = [](int64_t columns) {
    return static_cast<size_t>(tile_rows * (2 * round_up(columns, 16) + 16));
  };
  return writer.finish(
      {"generated/device/attention.cuh"}, {threads},
      {{element_count(blocks), 1, threads, 2 * (tile_bytes(key_size) + tile_bytes(node.shape.back()))}});
}

}  // namespace rabbet::detail::cuda
