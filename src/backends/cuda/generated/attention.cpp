// Sets up the kernel of device/attention.cuh.
#include "backends/cuda/codegen/attention_operands.h"
#include "backends/cuda/generated/generate.h"

namespace rabbet::detail::cuda {

Program generate_attention(const Group& group) {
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
  blocks.back() = ceil_div(queries, attention_rows);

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

  const size_t row_bytes =
      attention_row_bytes(static_cast<int>(key_size)) + attention_row_bytes(static_cast<int>(node.shape.back()));
  return writer.finish({"generated/device/attention.cuh"}, {attention_threads},
                       {{element_count(blocks), 1, attention_threads, row_bytes * 2 * attention_rows}});
}

}  // namespace rabbet::detail::cuda
