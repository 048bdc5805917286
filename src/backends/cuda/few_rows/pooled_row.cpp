// Sets up the kernel of device/pooled_row.cuh.
#include "backends/cuda/few_rows/pooled_row.h"

#include <algorithm>

#include "backends/cuda/few_rows/device/params.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int64_t splits = pooled_row_splits;
constexpr int64_t threads = warp_size * splits;
constexpr int64_t cluster_columns = 8 * splits;
constexpr int64_t most_k = threads * splits;
constexpr int64_t most_pixels = splits * pooled_row_warp_pixels;
constexpr int64_t resident_blocks = 2;

int64_t blocks_an_image(const Gemm& gemm) { return ceil_div(gemm.n, cluster_columns) * splits; }

bool is_made_of_vectors(const Node& node, std::initializer_list<int64_t> counts) {
  return node.is<Input>() && node.alignment == vector_bytes &&
         std::ranges::all_of(counts, [](int64_t count) { return count % 8 == 0; });
}

}  // namespace

std::optional<PooledRow> PooledRow::of(const Group& group, int processors) {
  const Graph& graph = group.graph;
  const auto moves = [](const Node& node) { return node.is<Slice>() || node.is<Broadcast>(); };
  if (graph.outputs.size() != 1 || std::ranges::any_of(graph.nodes, moves)) return std::nullopt;
  const std::optional<Epilogue> epilogue = Epilogue::of(group, graph.outputs[0]);
  if (!epilogue || epilogue->gemms.size() != 1) return std::nullopt;
  const Node& matmul = graph[epilogue->gemms[0]];
  if (!matmul.is<MatMul>() || !is_16bit_float(matmul.dtype)) return std::nullopt;
  const std::optional<Gemm> gemm = as_gemm(graph.operand(matmul, 0), graph.operand(matmul, 1), group.output(0));
  if (!gemm || gemm->batch != 1 || gemm->k > most_k || gemm->b.row_stride != 1 ||
      !is_made_of_vectors(graph.operand(matmul, 1), {gemm->k, gemm->b.column_stride}) ||
      gemm->m * blocks_an_image(*gemm) > resident_blocks * processors || !fits_32_bits(group)) {
    return std::nullopt;
  }

  NodeId pooled = matmul.operands[0];
  while (graph[pooled].is<Reshape>()) pooled = graph[pooled].operands[0];
  const Shape& shape = graph[pooled].shape;
  Axes kept = row_major_order(shape.size());
  std::erase_if(kept, [&](int64_t axis) { return shape[axis] == 1; });
  if (kept.empty() || shape[kept.back()] != gemm->k) return std::nullopt;
  const size_t channel_axis = kept.back();
  kept.pop_back();
  const std::optional<ChannelChain> scaling = ChannelChain::of(graph, pooled, channel_axis);
  const Reduce* sum = scaling ? std::get_if<Reduce>(&graph[scaling->source].op) : nullptr;
  if (!scaling || sum == nullptr || sum->kind != Reduction::sum || compute_type(sum->operand_type) != DType::f32)
    return std::nullopt;

  const NodeId id = graph[scaling->source].operands[0];
  const Node& features = graph[id];
  if (!features.is<Input>() || features.dtype != matmul.dtype) return std::nullopt;
  const LoopNest images = coalesce(features.shape, kept, {features.strides});
  const LoopNest pixels = coalesce(features.shape, sum->axes, {features.strides});
  if (images.sizes.size() > 1 || pixels.sizes.size() > 1 || pixels.sizes[0] > most_pixels ||
      features.strides[channel_axis] != 1 ||
      !is_made_of_vectors(features, {images.strides[0][0], pixels.strides[0][0]})) {
    return std::nullopt;
  }
  return PooledRow{id, images.strides[0][0], pixels.strides[0][0], pixels.sizes[0], *scaling, *gemm, *epilogue};
}

KernelSpec PooledRow::write(const Group& group) const {
  const Graph& graph = group.graph;
  const Node& matmul = graph[epilogue.gemms[0]];
  Writer writer(group);
  auto& params = writer.param<FewRowsParams<>>(instance("PooledRow", matmul.dtype, epilogue.bias_type(),
                                                        group.output(0).dtype, ceil_div(gemm.k, k_tile * splits)),
                                               "kernel");
  writer.bind(params.a, features, {image_stride, pixel_stride});
  writer.bind(params.b, matmul.operands[1], {gemm.b.column_stride});
  writer.bind(params.result, graph.outputs[0], {gemm.c.row_stride, gemm.c.column_stride});
  writer.bind(params.bias, epilogue.bias);
  std::tie(params.pixels, params.n, params.k) = std::tie(pixels, gemm.n, gemm.k);
  writer.define_immediates();
  const std::string scale = scaling.write(writer, graph, {DType::f32, 1}, {matmul.dtype, 1});
  writer.line("p.kernel(", scale, ", ", epilogue.write(writer, 1), ");");

  KernelSpec spec = writer.finish({"few_rows/device/pooled_row.cuh"},
                                  {threads, resident_blocks, graph.operand(matmul, 1).as<Input>().constant},
                                  {{blocks_an_image(gemm), gemm.m, threads}});
  spec.cluster = splits;
  spec.takes_most_shared_memory = true;
  return spec;
}

}  // namespace rabbet::detail::cuda
