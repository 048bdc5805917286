// Sets up the kernel of device/pooled_row.cuh.
#include "backends/cuda/few_rows/pooled_row.h"

#include <algorithm>

#include "backends/cuda/few_rows/device/sizes.h"

namespace rabbet::detail::cuda {
namespace {

constexpr int64_t parts = pooled_row_parts;
constexpr int64_t threads = warp_size * parts;
constexpr int64_t cluster_columns = 8 * parts;
constexpr int64_t most_terms = threads * parts;
constexpr int64_t most_pixels = parts * pooled_row_warp_pixels;
constexpr int64_t resident_blocks = 2;

int64_t blocks_an_image(const Gemm& gemm) { return ceil_div(gemm.n, cluster_columns) * parts; }

bool is_made_of_vectors(const Node& node, std::initializer_list<int64_t> counts) {
  return node.is<Input>() && node.alignment == vector_bytes &&
         std::ranges::all_of(counts, [](int64_t count) { return count % 8 == 0; });
}

}  // namespace

std::optional<PooledRow> PooledRow::of(const Group& group, int processors) {
  const Graph& graph = group.graph;
  if (graph.outputs.size() != 1) return std::nullopt;
  const std::optional<Epilogue> epilogue = Epilogue::of(group, graph.outputs[0]);
  if (!epilogue || epilogue->products.size() != 1) return std::nullopt;
  const Node& product = graph[epilogue->products[0]];
  if (!product.is<MatMul>() || !is_narrow(product.dtype)) return std::nullopt;
  const std::optional<Gemm> gemm = as_gemm(graph.operand(product, 0), graph.operand(product, 1), group.output(0));
  if (!gemm || gemm->batch != 1 || gemm->k > most_terms || gemm->b.row_stride != 1 ||
      !is_made_of_vectors(graph.operand(product, 1), {gemm->k, gemm->b.column_stride}) ||
      gemm->m * blocks_an_image(*gemm) > resident_blocks * processors || !fits_32_bits(group)) {
    return std::nullopt;
  }

  NodeId pooled = product.operands[0];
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
  if (!features.is<Input>() || features.dtype != product.dtype) return std::nullopt;
  const LoopNest images = coalesce(features.shape, kept, {features.strides});
  const LoopNest pixels = coalesce(features.shape, sum->axes, {features.strides});
  if (images.sizes.size() > 1 || pixels.sizes.size() > 1 || pixels.sizes[0] > most_pixels ||
      features.strides[channel_axis] != 1 ||
      !is_made_of_vectors(features, {images.strides[0][0], pixels.strides[0][0]})) {
    return std::nullopt;
  }
  return PooledRow{id, images.strides[0][0], pixels.strides[0][0], pixels.sizes[0], *scaling, *gemm, *epilogue};
}

Program PooledRow::write(const Group& group) const {
  const Graph& graph = group.graph;
  const Node& product = graph[epilogue.products[0]];
  Writer writer(group);
  const std::string kernel = writer.field(cat("PooledRow<", product.dtype, ", ", epilogue.bias_type(), ", ",
                                              group.output(0).dtype, ", ", ceil_div(gemm.k, step_terms * parts), '>'),
                                          "kernel");
  writer.operand(features, {image_stride, pixel_stride});
  writer.operand(product.operands[1], {gemm.b.column_stride});
  writer.operand(graph.outputs[0], {gemm.c.row_stride, gemm.c.column_stride});
  epilogue.write_bias(writer);
  writer.words({pixels, gemm.n, gemm.k});
  writer.define_immediates();
  const std::string scale = scaling.write(writer, graph, {DType::f32, 1}, {product.dtype, 1});
  writer.line(kernel, '(', scale, ", ", epilogue.write(writer, 1), ");");

  Program program = writer.finish({"few_rows/device/pooled_row.cuh"},
                                  {threads, resident_blocks, graph.operand(product, 1).as<Input>().constant},
                                  {{blocks_an_image(gemm), gemm.m, threads}});
  program.cluster = parts;
  program.takes_most_shared_memory = true;
  return program;
}

}  // namespace rabbet::detail::cuda
