#include "passes/passes.h"

namespace rabbet::detail {

Graph optimize(Graph graph, const Target& target, const CompileOptions& options,
               const std::vector<Destination>& destinations) {
  const Precision precision = options.precision;
  graph = recognize_group_norms(recognize_activations(simplify(std::move(graph))));
  if (target.is_gpu() && target.compute_capability >= 80)
    graph = recognize_attention(simplify(shrink_masks(std::move(graph))), options);
  graph = merge_matmuls(fold_scales(sink_views(hoist_slices(std::move(graph))), precision), options.keep_f32);
  if (target.is_gpu()) graph = sort_scatters(pad_channels(std::move(graph), precision));
  if (precision == Precision::f16) graph = lower_precision(graph, DType::f16, options.keep_f32);
  if (precision == Precision::bf16) graph = lower_precision(graph, DType::bf16, options.keep_f32);
  if (target.is_gpu()) graph = unfold_patches(std::move(graph));
  graph = simplify(sink_views(simplify(std::move(graph))));
  return assign_layouts(graph, target, precision, destinations);
}

}  // namespace rabbet::detail
