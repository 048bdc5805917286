#include "formats/onnx/registry.h"

#include <map>

namespace rabbet::detail::onnx {
namespace {

using Registry = std::map<std::pair<std::string_view, std::int64_t>, const Operator*>;

Registry collect_operators() {
  Registry registry;
  for (const Family& family : operator_families()) {
    for (const Operator& row : family.rows) registry[{row.type, row.since}] = &row;
  }
  return registry;
}

}  // namespace

std::vector<Family> operator_families() {
  return {{"Convolution", convolution_operators()},
          {"Pooling", pool_operators()},
          {"Resampling", resize_operators()},
          {"Resampling", grid_operators()},
          {"Linear algebra", linalg_operators()},
          {"Linear algebra", einsum_operators()},
          {"Attention", attention_operators()},
          {"Attention", multi_head_operators()},
          {"Attention", grouped_query_operators()},
          {"Recurrence", recurrent_operators()},
          {"Norms", norm_operators()},
          {"Norms", fused_norm_operators()},
          {"Activations", activation_operators()},
          {"Fused layers", fused_layer_operators()},
          {"Elementwise", elementwise_operators()},
          {"Along axes, global pools", reduction_operators()},
          {"Along axes, global pools", scan_operators()},
          {"Views", view_operators()},
          {"Copies", copy_operators()},
          {"Indexing", indexing_operators()},
          {"Quantisation", quantization_operators()},
          {"Quantisation", integer_product_operators()},
          {"Quantisation", packed_weight_operators()},
          {"Quantisation", quantized_layer_operators()},
          {"Signals, text", signal_operators()},
          {"Signals, text", ngram_operators()},
          {"Random", random_operators()},
          {"Losses", loss_operators()},
          {"Constants", constant_operators()},
          {"Data decides the size", selection_operators()},
          {"Control flow", control_operators()},
          {"Sequences, optionals, any value", sequence_operators()}};
}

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
