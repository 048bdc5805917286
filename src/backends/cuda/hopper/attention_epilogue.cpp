#include "backends/cuda/hopper/attention_epilogue.h"

#include <algorithm>

#include "backends/cuda/codegen/attention_operands.h"

namespace rabbet::detail::cuda::hopper {
namespace {

/// Of a view's first element in its root.
int64_t offset_of(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  if (node.role() != Role::view) return 0;
  const Node& from = graph.operand(node, 0);
  const std::optional<ViewLayout> layout = view_layout(node.op, from.shape, from.strides);
  if (!layout) fail("a reshape needs a copy");
  return layout->offset + offset_of(graph, node.operands[0]);
}

Strides strides_of(const Node& node) { return broadcast_strides(node.shape, node.strides, 4); }

}  // namespace

void add_attention(Problem& problem, const Graph& graph) {
  const Node& node = graph[graph.outputs[0]];
  GemmProblem& gemm = problem.gemm;
  GemmInputs& inputs = gemm.inputs[0];
  const Node& projected = graph[gemm.epilogue.result];
  if (gemm.inputs.size() > 1 || problem.gemm1 || gemm.prologue || gemm.batch > 1 || inputs.b_mn_major ||
      !graph[gemm.epilogue.gemms[0]].is<MatMul>() || gemm.epilogue.source() != gemm.epilogue.result ||
      projected.dtype != problem.dtype || !is_16bit_float(problem.dtype) ||
      !is_row_major(projected.shape, projected.strides))
    fail("attention can follow only a plain GEMM and its bias");
  if (node.shape.size() != 4 || node.shape[2] > 2 * wgmma_m) fail("attention follows a GEMM for up to 128 tokens");
  const auto [sequences, heads, tokens, size] = std::tuple(node.shape[0], node.shape[1], node.shape[2], node.shape[3]);
  const int64_t width = heads * size;
  if ((size != 32 && size != box_columns) || width % box_columns != 0 || gemm.n() != 3 * width ||
      gemm.m != sequences * tokens)
    fail("attention follows a GEMM for heads of 32 or 64");

  FusedAttention attention{graph.outputs[0]};
  for (const NodeId id : std::span(node.operands).first(3)) {
    const int64_t offset = offset_of(graph, id);
    if (graph.root_of(id) != gemm.epilogue.result || graph[id].shape != node.shape || offset % width != 0 ||
        offset >= gemm.n() || !same_layout(node.shape, graph[id].strides, {tokens * gemm.n(), size, gemm.n(), 1}))
      fail("Q, K and V must each be a third of the GEMM's columns");
    attention.thirds.push_back(offset / width);
  }
  const auto is_in_memory = [&](NodeId id) { return graph[id].is<Input>(); };
  if (!std::ranges::all_of(std::span(node.operands).subspan(3), is_in_memory) ||
      !OperandLayout{&node, strides_of(node)}.is_vector(3, 4))
    fail("attention's mask must be in memory, and its result aligned");

  std::tie(gemm.batch, gemm.m) = std::tie(sequences, tokens);
  const int64_t stride = inputs.a_map.strides[0];
  inputs.a_map = {{inputs.channels, tokens, sequences}, {stride, tokens * stride}};
  problem.attention = attention;
}

std::string declare_attention(Writer& writer, const Graph& graph, const GemmProblem& gemm,
                              const FusedAttention& attention) {
  const Node& node = graph[attention.node];
  const auto& op = node.as<Attention>();
  auto& params = writer.param<AttentionEpilogueParams<>>(
      instance("AttentionEpilogue", node.dtype, gemm.epilogue.bias_type(), join(attention.thirds, ", "),
               node.shape.back(), op.zero_for_nan, op.has_count, bias_arguments(graph, node)),
      "attention");
  writer.bind(params.out, attention.node, strides_of(node));
  if (node.bias() != no_node) writer.bind(params.mask, node.bias(), strides_of(graph[node.bias()]));
  writer.bind(params.bias, gemm.epilogue.bias);
  writer.bind(params.count, node.key_count());
  params.m = gemm.m;
  params.width = gemm.n() / 3;
  params.scale = static_cast<float>(op.scale);
  return "p.attention, false";
}

}  // namespace rabbet::detail::cuda::hopper
