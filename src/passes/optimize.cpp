#include "passes/passes.h"

namespace rabbet::detail {

Graph optimize(Graph graph, const Target& target, const CompileOptions& options,
               const std::vector<Destination>& destinations) {
  const Precision precision = options.precision;
  graph = fold_scales(simplify(graph));
  if (target.is_gpu()) graph = sort_scatters(pad_channels(graph, precision));
  if (precision == Precision::f16) graph = lower_precision(graph, DType::f16, options.keep_f32);
  if (precision == Precision::bf16) graph = lower_precision(graph, DType::bf16, options.keep_f32);
  graph = simplify(sink_views(simplify(graph)));
  return assign_layouts(graph, target, precision, destinations);
}

}  // namespace rabbet::detail
