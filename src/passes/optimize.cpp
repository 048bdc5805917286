#include "core/text.h"
#include "passes/passes.h"

namespace rabbet::detail {

Graph optimize(Graph graph, const Target& target, const CompileOptions& options, const PassHooks& hooks,
               const std::vector<Destination>& destinations) {
  const Precision precision = options.precision;
  const bool trains = graph.trains();
  if (trains && precision == Precision::f16)
    fail("compile: under precision f16 small gradients would become zero: use bf16");
  // The CPU gains from one attention node only where a key count spares it the tail.
  const auto is_length = [&](NodeId id) { return graph[id].as<Input>().settled; };
  const bool attends = target.is_gpu() || std::ranges::any_of(graph.inputs, is_length);
  graph = inline_composites(std::move(graph), hooks, options, attends);
  graph = recognize_group_norms(recognize_activations(simplify(std::move(graph))));
  const bool has_codes = std::ranges::any_of(graph.nodes, is_8bit_number, &Node::dtype);
  if (has_codes) graph = simplify(carry_codes(std::move(graph)));
  if (attends) graph = recognize_attention(simplify(shrink_masks(std::move(graph))), options, hooks);
  if (contains(graph.nodes, Role::composite, &Node::role))
    graph = simplify(inline_composites(std::move(graph), hooks, options));
  graph = merge_matmuls(fold_scales(sink_views(hoist_slices(std::move(graph))), precision), options.keep_f32);
  if (has_codes) graph = simplify(widen_products(std::move(graph), target, precision));
  if (target.has_mma_sync) graph = fold_upsampling(std::move(graph), options);
  if (target.is_gpu()) graph = sort_scatters(pad_channels(graph, precision, target));
  if (will_be_16bit(DType::f32, precision))
    graph = lower_precision(graph, stored_type(DType::f32, precision), options.keep_f32, hooks);
  if (trains) graph = join_moments(simplify(std::move(graph)));
  if (target.is_gpu()) graph = im2col_patches(std::move(graph), target);
  if (target.has_mma_sync) graph = fold_taps(split_phases(std::move(graph)));
  if (target.has_wgmma) graph = add_mask_spans(fold_thin_gradients(std::move(graph)));
  graph = simplify(sink_views(simplify(std::move(graph)), target.has_mma_sync));
  if (has_codes) graph = simplify(fold_requantization(std::move(graph), target));
  graph = keep_packed(std::move(graph), hooks);
  if (target.is_gpu()) graph = pad_products(std::move(graph));
  if (!trains) return assign_layouts(graph, target, precision, hooks, destinations);
  return recompute(assign_layouts(sink_losses(graph), target, precision, hooks, destinations), target);
}

}  // namespace rabbet::detail
