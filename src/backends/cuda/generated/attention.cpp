// Sets up the kernel of device/flash_attention.cuh.
#include "backends/cuda/codegen/attention_operands.h"
#include "backends/cuda/generated/generate.h"

namespace rabbet::detail::cuda {
namespace {

int64_t two_stages(int64_t key_size, int64_t value_size) {
  const int64_t row_bytes =
      attention_row_bytes(static_cast<int>(key_size)) + attention_row_bytes(static_cast<int>(value_size));
  return row_bytes * 2 * attention_rows;
}

}  // namespace

bool suits_attention(std::span<const TensorSpec> operands, const Target& target) {
  return target.has_mma_sync && suits_tensor_cores(operands) &&
         two_stages(operands[1].shape.back(), operands[2].shape.back()) <
             target.shared_bytes_per_sm - reserved_shared_bytes;
}

KernelSpec generate_attention(const Group& group) {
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
  writer.param<float>("f32", "scale") = static_cast<float>(op.scale);
  Writer::Members members{{"blocks", writer.space(blocks)},
                          {"queries", writer.integer(queries)},
                          {"keys", op.has_count ? '*' + writer.operand(node.key_count(), {})
                                                : writer.integer(graph[ids[1]].shape[rank - 2])},
                          {"scale", "p.scale"}};
  constexpr std::array names{"q", "k", "v", "out", "bias"};
  for (size_t i = 0; i < (node.bias() != no_node ? 5 : 4); ++i)
    members.emplace_back(names.at(i), writer.operand(ids[i], strides[i]));
  const std::string type = instance("FlashAttention", node.dtype, rank - 2, key_size, node.shape.back(),
                                    op.zero_for_nan, bias_arguments(group.graph, *group.anchor()));
  writer.line(writer.object(type, "attention", members), "();");

  const size_t shared_bytes = two_stages(key_size, node.shape.back());
  return writer.finish({"generated/device/flash_attention.cuh"}, {attention_threads},
                       {{element_count(blocks), 1, attention_threads, shared_bytes}});
}

}  // namespace rabbet::detail::cuda
