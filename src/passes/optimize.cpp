#include "passes/passes.h"

namespace rabbet::detail {

Graph optimize(Graph graph, const Target& target, Precision precision, const std::vector<Destination>& destinations) {
  graph = fold_scales(simplify(graph));
  if (target.is_gpu()) graph = sort_scatters(pad_channels(graph, precision));
  if (precision == Precision::f16) graph = lower_precision(graph, DType::f16);
  if (precision == Precision::bf16) graph = lower_precision(graph, DType::bf16);
  graph = simplify(sink_views(simplify(graph)));
  return assign_layouts(graph, target, precision, destinations);
}

}  // namespace rabbet::detail
