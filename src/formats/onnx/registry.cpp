#include "formats/onnx/registry.h"

#include <map>

namespace rabbet::detail::onnx {
namespace {

using Registry = std::map<std::pair<std::string_view, std::int64_t>, const Operator*>;

Registry collect_operators() {
  Registry registry;
  for (const Operators family :
       {activation_operators(),    attention_operators(),   constant_operators(),   control_operators(),
        convolution_operators(),   copy_operators(),        einsum_operators(),     elementwise_operators(),
        grid_operators(),          indexing_operators(),    linalg_operators(),     loss_operators(),
        ngram_operators(),         norm_operators(),        pool_operators(),       quantization_operators(),
        recurrent_operators(),     reduction_operators(),   resize_operators(),     scan_operators(),
        selection_operators(),     sequence_operators(),    signal_operators(),     view_operators(),
        grouped_query_operators(), fused_layer_operators(), fused_norm_operators(), multi_head_operators(),
        random_operators()}) {
    for (const Operator& row : family) registry[{row.type, row.since}] = &row;
  }
  return registry;
}

}  // namespace

const Operator* find_operator(const Node& node, std::int64_t opset) {
  static const Registry registry = collect_operators();
  if (node.type.find('.') != std::string_view::npos) return nullptr;
  const std::string type = node.full_type();
  const auto later = registry.upper_bound({type, opset});
  if (later == registry.begin()) return nullptr;
  const Operator* row = std::prev(later)->second;
  return row->type == type ? row : nullptr;
}

}  // namespace rabbet::detail::onnx
