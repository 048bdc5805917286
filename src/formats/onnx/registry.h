// The supported operators. A new one is a row in its family's table under operators/.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/onnx/call.h"

namespace rabbet::detail::onnx {

constexpr std::int64_t oldest_opset = 7;
/// A later opset may change what any operator means, so raising this takes a look at each one that it revises.
constexpr std::int64_t newest_opset = 29;

/// A node's results in order. Optional ones at the end may be left out.
struct Outputs {
  Outputs(Tensor only) : tensors{std::move(only)} {}
  Outputs(std::vector<Tensor> all) : tensors(std::move(all)) {}
  Outputs(Value only) : values{std::move(only)} {}
  Outputs(std::vector<Value> all) : values(std::move(all)) {}
  std::vector<Tensor> tensors;
  std::vector<Value> values;  ///< In place of tensors, from an operator whose results may be of any kind.
};

struct Operator {
  std::string_view type;  ///< With its domain, unless that is ONNX's own.
  std::int64_t since;     ///< The first opset that this row serves. A row of the same type with a later one takes over.
  Outputs (*trace)(Call&);
  bool reads_values = true;  ///< False if its inputs' shapes are enough, which makes its result a constant.
  bool on_host = false;      ///< True if it reads all its inputs and computes in C++. `explain` says so.
  bool is_random = false;    ///< True if each run gives other results.
};

using Operators = std::span<const Operator>;

Operators activation_operators();
Operators attention_operators();
Operators constant_operators();
Operators control_operators();
Operators convolution_operators();
Operators copy_operators();
Operators einsum_operators();
Operators elementwise_operators();
Operators fused_layer_operators();
Operators fused_norm_operators();
Operators grid_operators();
Operators grouped_query_operators();
Operators indexing_operators();
Operators integer_product_operators();
Operators linalg_operators();
Operators loss_operators();
Operators multi_head_operators();
Operators ngram_operators();
Operators norm_operators();
Operators packed_weight_operators();
Operators pool_operators();
Operators quantization_operators();
Operators quantized_layer_operators();
Operators random_operators();
Operators recurrent_operators();
Operators reduction_operators();
Operators resize_operators();
Operators scan_operators();
Operators selection_operators();
Operators sequence_operators();
Operators signal_operators();
Operators view_operators();

struct Family {
  std::string_view title;  ///< In docs/operators.md, which is made from these.
  Operators rows;
};

std::vector<Family> operator_families();

/// Null if there is none.
const Operator* find_operator(const Node& node, std::int64_t opset);

/// An operator that is one public function of its one input.
template <Tensor (*function)(const Tensor&, const Tensor& out)>
Outputs unary(Call& call) {
  return function(call.input(0), {});
}

}  // namespace rabbet::detail::onnx
