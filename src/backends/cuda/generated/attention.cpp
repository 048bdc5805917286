// Sets up the kernels of device/flash_attention.cuh and device/split_attention.cuh.
#include "backends/cuda/codegen/attention_operands.h"
#include "backends/cuda/codegen/device/gemm_params.h"
#include "backends/cuda/generated/generate.h"

namespace rabbet::detail::cuda {
namespace {

int64_t row_bytes(int64_t key_size, int64_t value_size) {
  return attention_row_bytes(static_cast<int>(key_size)) + attention_row_bytes(static_cast<int>(value_size));
}

/// The parts of a wider head's queries would leave no registers for its output.
bool suits_split_attention(std::span<const TensorSpec> operands) {
  return std::ranges::all_of(operands.first(3), [](const TensorSpec& one) {
    return one.dtype == DType::f32 && one.shape.back() % 8 == 0 && one.shape.back() <= 128;
  });
}

}  // namespace

bool suits_attention(std::span<const TensorSpec> operands, const Target& target) {
  const int64_t two_stages = 2 * row_bytes(operands[1].shape.back(), operands[2].shape.back()) * attention_rows;
  return target.has_mma_sync &&
         (suits_split_attention(operands) ||
          (suits_tensor_cores(operands) && two_stages < target.shared_bytes_per_sm - reserved_shared_bytes));
}

bool is_better_unfused(std::span<const TensorSpec> operands, const Target& target) {
  const Shape& q = operands[0].shape;
  const int64_t blocks = element_count(std::span(q).first(q.size() - 2)) * ceil_div(q.end()[-2], attention_rows);
  return operands[0].dtype == DType::f32 && operands[1].shape.end()[-2] > 512 && 2 * blocks < target.processors;
}

KernelSpec generate_attention(const Group& group, int64_t processors) {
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
  const bool is_f32 = node.dtype == DType::f32;
  // In f32 the warps share the work of splitting the keys, so more of them pay, as long as there are blocks for every
  // SM.
  const int64_t rows = is_f32 && queries > attention_rows && element_count(blocks) >= 2 * processors * attention_rows
                           ? 2 * attention_rows
                           : attention_rows;
  const int64_t threads = rows / warp_rows * warp_size;
  blocks.back() = ceil_div(queries, rows);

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
  const int64_t parts = group.allow_tf32 ? 2 : f32_parts;
  const int64_t keys = !is_f32 ? attention_rows : key_size + node.shape.back() > 128 ? 16 : 32;  // as registers allow
  const std::string type =
      instance(is_f32 ? "SplitAttention" : "FlashAttention",
               is_f32 ? cat(parts, ", ", threads / warp_size, ", ", keys) : cat(node.dtype), rank - 2, key_size,
               node.shape.back(), op.zero_for_nan, bias_arguments(graph, node));
  writer.line(writer.object(type, "attention", members), "();");

  const size_t shared_bytes = (is_f32 ? parts : 2) * keys * row_bytes(key_size, node.shape.back());
  return writer.finish({is_f32 ? "generated/device/split_attention.cuh" : "generated/device/flash_attention.cuh"},
                       {threads}, {{element_count(blocks), 1, threads, shared_bytes}});
}

}  // namespace rabbet::detail::cuda
